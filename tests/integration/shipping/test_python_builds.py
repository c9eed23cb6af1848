def test_it_runs_on_a_python_that_lacks_memfd_create_as_condas_does(machine):
    lacking = machine.write("conda/sitecustomize.py", "import os; vars(os).pop('memfd_create', None)").parent
    source = """
        import os, numpy, remote

        @remote.remote_class
        class Summer:
            def sum(self, array):
                return hasattr(os, "memfd_create"), int(array.sum())

        remote.connect(cpu_num=1, gpu_num=0)
        print(Summer().sum(numpy.ones(1 << 20)))
    """
    env = {"PYTHONPATH": f"{lacking}:{machine.env['PYTHONPATH']}"}
    assert machine.script(source, env=env).stdout == f"(False, {1 << 20})\n"
