"""Each library behind one small interface, with its default settings.

The methods are coroutines because xoscar's are. Those of the others never suspend, and run without an event loop.
"""

import asyncio
import contextlib
import os

from benchmarks.subject import Subject


class Library:
    only = None
    """A specialist lists here the workloads that it is meant for."""

    def run(self, work):
        with contextlib.suppress(StopIteration):
            work.send(None)

    async def start(self, actors, apart=False):
        """Be ready to host that many actors. With `apart`, as if they were on another host."""

    async def create(self):
        """An actor. It has a process of its own, except under Dask."""

    async def call(self, actor, method, *args):
        """One blocking call."""

    async def call_all(self, calls):
        """Send every (actor, method, args), then wait for all."""

    async def broadcast(self, actors, method, value):
        return await self.call_all([(actor, method, (value,)) for actor in actors])


class Xparl(Library):
    async def start(self, actors, apart=False):
        import remote

        if apart:
            os.environ["XPARL_TRANSPORT"] = "tcp"
        remote.connect()
        self.remote, self.cls = remote, remote.remote_class(n_cpu=0)(Subject)  # a running Ray actor books no CPU either

    async def create(self):
        return self.cls()

    async def call(self, actor, method, *args):
        return getattr(actor, method)(*args)

    async def call_all(self, calls):
        call = self.remote.call
        return self.remote.gather([call(getattr(actor, method), *args) for actor, method, args in calls])

    async def broadcast(self, actors, method, value):
        return self.remote.broadcast(actors, method, value)

    async def destroy(self, actor):
        self.remote.destroy(actor)

    async def stop(self):
        self.remote.disconnect()


class Ray(Library):
    async def start(self, actors, apart=False):
        import ray

        self.ray, self.cluster, options = ray, None, {}
        if apart:
            self.cluster = two_ray_nodes()[0]
            options = {"num_cpus": 0, "resources": {"far": 0.01}}
        else:
            ray.init()
        self.cls = ray.remote(Subject).options(**options)

    async def create(self):
        return self.cls.remote()

    async def call(self, actor, method, *args):
        return self.ray.get(getattr(actor, method).remote(*args))

    async def call_all(self, calls):
        return self.ray.get([getattr(actor, method).remote(*args) for actor, method, args in calls])

    async def broadcast(self, actors, method, value):
        return await super().broadcast(actors, method, self.ray.put(value))

    async def destroy(self, actor):
        self.ray.kill(actor)

    async def stop(self):
        self.ray.shutdown()
        if self.cluster:
            self.cluster.shutdown()


class RayCompiledGraph(Ray):
    """An actor can be in one graph at a time, so a graph is compiled whenever the actors or the method change."""

    only = "calls", "lockstep"
    graph = shape = None

    async def call(self, actor, method, *args):
        if self.shape != (actor, method):
            self.compile((actor, method), lambda inputs: getattr(actor, method).bind(*inputs), len(args))
        return self.graph.execute(*args).get()

    async def call_all(self, calls):
        """All the calls must have the same method and arguments."""
        actors, (_, method, args) = [call[0] for call in calls], calls[0]
        if self.shape != (actors, method):
            from ray.dag import MultiOutputNode

            def bind(inputs):
                return MultiOutputNode([getattr(actor, method).bind(*inputs) for actor in actors])

            self.compile((actors, method), bind, len(args))
        return self.ray.get(self.graph.execute(*args))

    def compile(self, shape, bind, arguments):
        from ray.dag import InputNode

        if self.graph:
            self.graph.teardown()
        with InputNode() as node:
            outputs = bind([node] if arguments == 1 else [node[position] for position in range(arguments)])
        self.graph, self.shape = outputs.experimental_compile(), shape


def two_ray_nodes(head_cpus=0):
    """A head, to which we are connected, and a node with the resource "far" and an object store of its own."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=head_cpus, object_store_memory=2 << 30)
    ray.init(address=cluster.address)
    far = cluster.add_node(num_cpus=2 - head_cpus, resources={"far": 1}, object_store_memory=2 << 30)
    return cluster, far


class Xoscar(Library):
    def run(self, work):
        asyncio.run(work)

    async def start(self, actors, apart=False):
        import xoscar

        from benchmarks.xoscar_subject import XoscarSubject

        self.xoscar, self.cls = xoscar, XoscarSubject
        self.pool = await xoscar.create_actor_pool("127.0.0.1", n_process=actors)
        await self.pool.start()
        self.idle = list(self.pool.sub_processes)

    async def create(self):
        address = self.idle.pop() if self.idle else await self.pool.append_sub_pool()
        return await self.xoscar.create_actor(self.cls, address=address)

    async def call(self, actor, method, *args):
        return await getattr(actor, method)(*args)

    async def call_all(self, calls):
        return await asyncio.gather(*(getattr(actor, method)(*args) for actor, method, args in calls))

    async def destroy(self, actor):
        await self.xoscar.destroy_actor(actor)
        await self.pool.remove_sub_pool(actor.address)

    async def stop(self):
        await self.pool.stop()


class Dask(Library):
    async def start(self, actors, apart=False):
        from distributed import Client

        self.client = Client()

    async def create(self):
        return self.client.submit(Subject, actor=True, pure=False).result()

    async def call(self, actor, method, *args):
        return getattr(actor, method)(*args).result()

    async def call_all(self, calls):
        futures = [getattr(actor, method)(*args) for actor, method, args in calls]
        return [future.result() for future in futures]

    async def stop(self):
        self.client.shutdown()


class Monarch(Library):
    only = "calls", "pipelined", "lockstep"

    async def start(self, actors, apart=False):
        from monarch.actor import this_host

        from benchmarks.monarch_subject import MonarchSubject

        self.processes = this_host().spawn_procs(per_host={"n": actors})
        self.mesh = self.processes.spawn("subject", MonarchSubject)
        self.actors = [self.mesh.slice(n=position) for position in range(actors)]
        self.idle = self.actors[::-1]

    async def create(self):
        return self.idle.pop()

    async def call(self, actor, method, *args):
        return getattr(actor, method).call_one(*args).get()

    async def call_all(self, calls):
        """The same call to every actor goes to the mesh as one message."""
        _, method, args = calls[0]
        if calls == [(actor, method, args) for actor in self.actors]:
            return list(getattr(self.mesh, method).call(*args).get().values())
        futures = [getattr(actor, method).call_one(*args) for actor, method, args in calls]
        return [future.get() for future in futures]

    async def stop(self):
        self.processes.stop().get()


LIBRARIES = {
    "xparl": Xparl,
    "Ray": Ray,
    "Ray Compiled Graph": RayCompiledGraph,
    "Monarch": Monarch,
    "xoscar": Xoscar,
    "Dask": Dask,
}
