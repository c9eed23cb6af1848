"""`remote_class`, and the proxy that it puts in the class's place.

The proxy is an empty class whose metaclass passes everything on to the class as it was written, except the call, which
makes an actor. The class as written is never changed. Stored pickles name `_stand_in`, `_rebuild`, `_written`,
`plain_class`, `_Recipe` and the metaclasses, so those must keep their names and this module.
"""

from __future__ import annotations

import abc
import contextlib
import copyreg
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, overload

from remote.calls.pickling import definitions, values
from remote.client import hosted_actor
from remote.options import actor_options as opts

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
_TARGET = "__xparl_target__"
_JOINED_FOR = "__xparl_joined_for__"


class _ProxyTarget:
    """What a proxy stands for. `earlier` are the proxies that it replaced, if the class was decorated again."""

    def __init__(self, proxy: type, written: type, options: opts.Checked, joins: bool, earlier: tuple[type, ...]):
        self.proxy, self.written, self.options, self.joins, self.earlier = proxy, written, options, joins, earlier

    @functools.cached_property
    def plain(self) -> type:
        """The class of the object in the actor.

        In `super(Name, self)`, `Name` now means the proxy, so the proxy must be among the object's classes, right after
        the class as written. For a class with such code, `joins` is true, and a *joined* subclass of both is made.
        """
        written = self.written
        if not self.joins:
            return written
        proxies = self.proxy, *self.earlier
        namespace = {name: getattr(written, name) for name in ("__module__", "__qualname__", "__doc__")}
        meta = _inert_metaclass(type(written))
        for proxy in proxies:
            type.__setattr__(proxy, "__class__", _Inert)
        try:
            bases = written, *proxies, *written.__bases__
            joined: type = meta(written.__name__, bases, {**namespace, "__slots__": (), _JOINED_FOR: self.proxy})
        finally:
            for proxy in proxies:
                type.__setattr__(proxy, "__class__", RemoteClass)
        let_pickle_find(joined)
        if joined.__module__ == "__main__":
            definitions.script_objects[joined.__qualname__] = joined
        return joined


class _Recipe(functools.partial[type]):
    """A call that makes a class again, in the guise of that class's only base.

    cloudpickle copies a class that it cannot import, and has no hook by which a metaclass could say how. It does pickle
    the class's bases, and gives them to the metaclass on loading. So cloudpickle alone is shown a recipe instead.
    """

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()


def _recipe_in(namespace: dict[str, Any]) -> _Recipe | None:
    return next((base for base in namespace.get("__orig_bases__", ()) if type(base) is _Recipe), None)


def _cloudpickle_asks() -> bool:
    """Whether the caller's caller is cloudpickle, or a copy of it such as joblib's."""
    return str(sys._getframe(2).f_globals.get("__name__")).endswith("cloudpickle.cloudpickle")


class _Inert(type):
    """The metaclass of a joined class, and of a proxy while it serves as a base. It passes nothing on."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        recipe = _recipe_in(namespace)
        return recipe() if recipe else super().__new__(mcs, name, bases, namespace, **keywords)

    def _shown_bases(cls) -> Any:
        if _JOINED_FOR in vars(cls) and _cloudpickle_asks():
            return (_Recipe(plain_class, vars(cls)[_JOINED_FOR]),)
        return vars(type)["__bases__"].__get__(cls)

    __bases__: Any = property(_shown_bases, vars(type)["__bases__"].__set__)


class _SubclassCheck(type):
    """Makes `issubclass(proxy, Base)` true, without running the hooks that deriving from `Base` would run."""

    def mro(cls) -> list[type]:
        return [cls, *filter(_is_laid_out_plainly, _target_of(cls).written.__mro__[1:])]


def _is_laid_out_plainly(cls: type) -> bool:
    """Whether the class has no fields in C or slots. Python allows no other in the MRO of a proxy, which has none."""
    if cls is object:
        return True
    fields = (member for base in cls.__mro__[:-1] for member in vars(base).values())
    has_slots = any(type(member) is types.MemberDescriptorType for member in fields)
    return not (has_slots or cls.__itemsize__) and cls.__basicsize__ <= _ProxyTarget.__basicsize__


@functools.cache
def _inert_metaclass(meta: type) -> Any:
    """`_Inert` comes first, so that it sees a recipe even if `meta.__new__` does not call `super()`."""
    return meta if issubclass(meta, _Inert) else _Inert if meta is type else type(meta.__name__, (_Inert, meta), {})


def _target_of(proxy: Any) -> _ProxyTarget:
    target: _ProxyTarget = type.__getattribute__(proxy, "__dict__")[_TARGET]
    return target


def _stand_in(written: type, options: opts.Checked, joins: bool, earlier: tuple[type, ...] = ()) -> Any:
    namespace = {"__slots__": (), "__module__": written.__module__, "__qualname__": written.__qualname__}
    proxy = _Inert(written.__name__, (), {**namespace, "__doc__": written.__doc__})
    setattr(proxy, _TARGET, _ProxyTarget(proxy, written, options, joins, earlier))
    proxy.__class__ = _SubclassCheck
    with contextlib.suppress(TypeError):  # a base from C can have fields that do not show
        proxy.__bases__ = (object,)  # makes Python compute the MRO again
    proxy.__class__ = RemoteClass
    let_pickle_find(written)
    return proxy


class RemoteClass(abc.ABCMeta):
    """The metaclass of proxies. It derives from ABCMeta only so that a subclass may also have abstract bases."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        """A subclass of a remote class is a remote class, with the same options."""
        if recipe := _recipe_in(namespace):
            return recipe()
        plain_bases = tuple(plain_class(base) for base in bases)
        meta, _, keywords = types.prepare_class(name, plain_bases, keywords)
        written = meta(name, plain_bases, namespace, **keywords)
        cell = namespace.get("__classcell__")
        options = next(_target_of(base).options for base in bases if type(base) is RemoteClass)
        proxy = _stand_in(written, options, joins=cell is not None or _names_itself_to_super(written))
        if cell is not None:  # Python insists that a bare `super()` refer to the class that is returned
            cell.cell_contents = proxy
        return proxy

    def __init__(cls, *args: Any, **keywords: Any) -> None:
        pass

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        target = _target_of(cls)
        return _create(target.plain, target.options, args, kwargs)

    def __getattribute__(cls, name: str) -> Any:
        target = _target_of(cls)
        if name == "_original":
            return target.plain
        if name == "options" and not hasattr(target.written, name):
            return functools.partial(_with_options, cls)
        if name == "__signature__":
            return inspect.signature(target.written)
        if name == "__class__":
            return RemoteClass
        if name in ("__bases__", "__dict__", "_abc_impl") and _cloudpickle_asks():
            recipe = _Recipe(_stand_in, target.written, target.options, target.joins, target.earlier)
            return {"__bases__": (recipe,), "__dict__": {}, "_abc_impl": vars(abc.ABC)["_abc_impl"]}[name]
        return getattr(target.written if name in _AS_WRITTEN else target.plain, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(_target_of(cls).written, name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(_target_of(cls).written, name)

    def __dir__(cls) -> list[str]:
        return dir(_target_of(cls).written)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls

    def __instancecheck__(cls, instance: Any) -> bool:
        written = _target_of(cls).written
        if hasattr(type(instance), "__xparl_lease__"):
            from remote.client import handle as handles

            return handles.qualified_name(written) in instance.__xparl_lease__.driver.interface.lineage
        return isinstance(instance, written)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(plain_class(subclass), _target_of(cls).written)


_AS_WRITTEN = {
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__dict__",
    "__mro__",
    "__bases__",
    "__annotations__",
}


def plain_class(cls: type) -> type:
    return _target_of(cls).plain if type(cls) is RemoteClass else cls


def options_of(cls: type) -> opts.Checked:
    return _target_of(cls).options if type(cls) is RemoteClass else {}


def _with_options(cls: type, /, **options: Any) -> Callable[..., Any]:
    """`Cls.options(**options)(*args)` makes one actor with other options."""
    plain, merged = plain_class(cls), opts.merge(options_of(cls), opts.check(options))
    return lambda *args, **kwargs: _create(plain, merged, args, kwargs)


def _names_itself_to_super(cls: type) -> bool:
    """Whether some method, however it is wrapped, seems to say `super(Name, self)`."""

    def codes(thing: Any, depth: int) -> Iterator[types.CodeType]:
        if type(thing) is types.CodeType:
            yield thing
            inner = list(thing.co_consts)
        elif type(thing) is types.FunctionType:
            inner = [thing.__code__, *definitions.cell_values(thing).values()]
        elif hasattr(type(thing), "__get__") and not issubclass(type(thing), type):
            inner = [getattr(thing, name, None) for name in ("__func__", "__wrapped__", "func", "fget", "fset", "fdel")]
        else:
            return
        for part in inner if depth else ():
            yield from codes(part, depth - 1)

    return any(
        "super" in code.co_names and cls.__name__ in code.co_names + code.co_freevars
        for member in vars(cls).values()
        for code in codes(member, 6)
    )


@overload
def remote_class(cls: type[T], /, **options: Unpack[opts.Options]) -> type[T]: ...
@overload
def remote_class(**options: Unpack[opts.Options]) -> Callable[[type[T]], type[T]]: ...
def remote_class(cls: Any = None, /, **options: Any) -> Any:
    """Make each instance of the class an actor: an object in a process of its own, somewhere in the cluster.

    Use it bare or with options, such as `n_cpu`, `n_gpu`, `max_memory` and `wait=False`. On a class that is already
    remote it overrides options, as does `Cls.options(**options)(*args)`. `Cls._original` is the plain class.
    """
    checked = opts.check(options)

    def decorate(cls: Any) -> Any:
        if not isinstance(cls, type):
            raise TypeError(f"remote_class goes on a class, not on {cls!r}. Options are given by name")
        merged = opts.merge(options_of(cls), checked)
        if type(cls) is not RemoteClass:
            return _stand_in(cls, merged, _JOINED_FOR not in vars(cls) and _names_itself_to_super(cls))
        target = _target_of(cls)
        return _stand_in(target.written, merged, target.joins, (cls, *target.earlier))

    return decorate if cls is None else decorate(cls)


def _by_its_name(cls: type) -> Any:
    named: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        named = getattr(named, part, None)
    return named


def _create(cls: type, options: opts.Checked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from remote.client import actors  # imported late, so that it can load while an embedded cluster starts

    return actors.create(cls, options, args, kwargs)


def let_pickle_find(cls: type) -> None:
    """Let plain pickle save instances, which it refuses to do once the name of their class means the proxy."""
    if "<locals>" not in cls.__qualname__ and cls.__module__ != "builtins" and cls not in copyreg.dispatch_table:
        copyreg.pickle(cls, _reduce_instance)


def _reduce_instance(instance: Any) -> Any:
    cls, reduction = type(instance), instance.__reduce_ex__(4)
    named = _by_its_name(cls)
    # In an actor, a script's class keeps its name, but the pickle may go to the client, where the name means the proxy.
    rebound = type(named) is RemoteClass or (hosted_actor.hosted and cls.__module__ == "__main__")
    if rebound and plain_class(named) is cls and not isinstance(reduction, str):
        make, arguments, *rest = reduction
        if make is cls:
            return _rebuild, (named, None, arguments), *rest
        if arguments and arguments[0] is cls:
            return _rebuild, (named, make, arguments[1:]), *rest
    return reduction


def _rebuild(proxy: type, make: Any, arguments: tuple[Any, ...]) -> Any:
    cls = plain_class(proxy)
    return make(cls, *arguments) if make else cls(*arguments)


def _reduce_class(cls: type) -> Any:
    """Pickle a class by name if that name now means its proxy. cloudpickle would fall back to copying the class."""
    if type(cls) is not RemoteClass and _JOINED_FOR in vars(cls):
        return getattr, (vars(cls)[_JOINED_FOR], "_original")
    importable = cls.__module__ != "__main__" and getattr(sys.modules.get(cls.__module__), "__file__", None)
    named = _by_its_name(cls) if importable else None
    if type(cls) is RemoteClass:
        target = _target_of(cls)
        if named is cls:
            return cls.__qualname__
        arguments = target.written, target.options, target.joins, target.earlier
        return definitions.once, (definitions.token_of(cls), _stand_in, arguments)
    return (_written, (named,)) if type(named) is RemoteClass and _target_of(named).written is cls else None


def _written(proxy: type) -> type:
    return _target_of(proxy).written


values.class_reducers.append(_reduce_class)
