"""`remote_class`, and the stand-in that it puts in the class's place.

The stand-in is an empty class whose metaclass passes everything on to the class as it was written, except the call,
which makes an actor. The class as written is never changed.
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
from remote.client import identity
from remote.options import actor_options as opts

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
_BEHIND = "__xparl_behind__"
_JOINED_FOR = "__xparl_joined_for__"


class _ProxyTarget:
    """What a stand-in stands for."""

    def __init__(self, proxy: type, written: type, options: opts.Checked, joins: bool, earlier: tuple[type, ...]):
        self.proxy, self.written, self.options, self.joins, self.earlier = proxy, written, options, joins, earlier

    @functools.cached_property
    def plain(self) -> type:
        """The class of the object in the actor.

        `super(Name, self)` needs the stand-in, which is what `Name` now means, among the object's classes, right after
        the class as written. Only for code of that kind is a subclass made that has it there.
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
    """Makes `issubclass(stand_in, Base)` true, without the hooks that deriving from `Base` would run."""

    def mro(cls) -> list[type]:
        return [cls, *filter(_is_laid_out_plainly, _behind(cls).written.__mro__[1:])]


def _is_laid_out_plainly(cls: type) -> bool:
    """Python allows no other in the order of a class without fields, and a stand-in has none."""
    if cls is object:
        return True
    fields = (member for base in cls.__mro__[:-1] for member in vars(base).values())
    has_slots = any(type(member) is types.MemberDescriptorType for member in fields)
    return not (has_slots or cls.__itemsize__) and cls.__basicsize__ <= _ProxyTarget.__basicsize__


@functools.cache
def _inert_metaclass(meta: type) -> Any:
    return meta if issubclass(meta, _Inert) else _Inert if meta is type else type(meta.__name__, (meta, _Inert), {})


def _behind(proxy: Any) -> _ProxyTarget:
    behind: _ProxyTarget = type.__getattribute__(proxy, "__dict__")[_BEHIND]
    return behind


def _stand_in(written: type, options: opts.Checked, joins: bool, earlier: tuple[type, ...] = ()) -> Any:
    namespace = {"__slots__": (), "__module__": written.__module__, "__qualname__": written.__qualname__}
    proxy = _Inert(written.__name__, (), {**namespace, "__doc__": written.__doc__})
    setattr(proxy, _BEHIND, _ProxyTarget(proxy, written, options, joins, earlier))
    proxy.__class__ = _SubclassCheck
    with contextlib.suppress(TypeError):  # a base from C can have fields that do not show
        proxy.__bases__ = (object,)  # has Python ask for the order anew
    proxy.__class__ = RemoteClass
    let_pickle_find(written)
    return proxy


class RemoteClass(abc.ABCMeta):
    """The metaclass of stand-ins. It derives from ABCMeta only so that a subclass may also have abstract bases."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        """A subclass of a remote class is a remote class, with the same options."""
        if recipe := _recipe_in(namespace):
            return recipe()
        plain_bases = tuple(plain_class(base) for base in bases)
        meta, _, keywords = types.prepare_class(name, plain_bases, keywords)
        written = meta(name, plain_bases, namespace, **keywords)
        cell = namespace.get("__classcell__")
        options = next(_behind(base).options for base in bases if type(base) is RemoteClass)
        proxy = _stand_in(written, options, joins=cell is not None or _names_itself_to_super(written))
        if cell is not None:  # Python insists that a bare `super()` refer to the class that we return
            cell.cell_contents = proxy
        return proxy

    def __init__(cls, *args: Any, **keywords: Any) -> None:
        pass

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        behind = _behind(cls)
        return _create(behind.plain, behind.options, args, kwargs)

    def __getattribute__(cls, name: str) -> Any:
        behind = _behind(cls)
        if name == "_original":
            return behind.plain
        if name == "options" and not hasattr(behind.written, name):
            return functools.partial(_with_options, cls)
        if name == "__signature__":
            return inspect.signature(behind.written)
        if name == "__class__":
            return RemoteClass
        if name in ("__bases__", "__dict__", "_abc_impl") and _cloudpickle_asks():
            recipe = _Recipe(_stand_in, behind.written, behind.options, behind.joins, behind.earlier)
            return {"__bases__": (recipe,), "__dict__": {}, "_abc_impl": vars(abc.ABC)["_abc_impl"]}[name]
        return getattr(behind.written if name in _AS_WRITTEN else behind.plain, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(_behind(cls).written, name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(_behind(cls).written, name)

    def __dir__(cls) -> list[str]:
        return dir(_behind(cls).written)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls

    def __instancecheck__(cls, instance: Any) -> bool:
        written = _behind(cls).written
        if hasattr(type(instance), "__xparl_lease__"):
            from remote.client import handle as handles

            return handles.qualified_name(written) in instance.__xparl_lease__.driver.interface.lineage
        return isinstance(instance, written)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(plain_class(subclass), _behind(cls).written)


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
    return _behind(cls).plain if type(cls) is RemoteClass else cls


def options_of(cls: type) -> opts.Checked:
    return _behind(cls).options if type(cls) is RemoteClass else {}


def _with_options(cls: type, /, **options: Any) -> Callable[..., Any]:
    """`Cls.options(**options)(*args)` makes one actor with other options."""
    plain, merged = plain_class(cls), opts.merge(options_of(cls), opts.check(options))
    return lambda *args, **kwargs: _create(plain, merged, args, kwargs)


def _names_itself_to_super(cls: type) -> bool:
    def codes(thing: Any, depth: int) -> Iterator[types.CodeType]:
        if type(thing) is types.CodeType:
            yield thing
            inner = list(thing.co_consts)
        elif type(thing) is types.FunctionType:
            inner = [thing.__code__, *(_contents(cell) for cell in thing.__closure__ or ())]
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


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned, as with a local class's own name
        return None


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
        behind = _behind(cls)
        return _stand_in(behind.written, merged, behind.joins, (cls, *behind.earlier))

    return decorate if cls is None else decorate(cls)


def _by_its_name(cls: type) -> Any:
    named: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        named = getattr(named, part, None)
    return named


def _create(cls: type, options: opts.Checked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from remote.client import actors  # late, so that it can load while an embedded cluster starts

    return actors.create(cls, options, args, kwargs)


def let_pickle_find(cls: type) -> None:
    """Plain pickle, as in a process pool or `torch.save`, refuses an object whose class's name means something else."""
    if "<locals>" not in cls.__qualname__ and cls.__module__ != "builtins" and cls not in copyreg.dispatch_table:
        copyreg.pickle(cls, _reduce_instance)


def _reduce_instance(instance: Any) -> Any:
    cls, reduction = type(instance), instance.__reduce_ex__(4)
    named = _by_its_name(cls)
    rebound = type(named) is RemoteClass or (identity.hosted and cls.__module__ == "__main__")  # in the client it is
    if rebound and plain_class(named) is cls and not isinstance(reduction, str):
        make, arguments, *rest = reduction
        if make is cls:
            return _rebuild, (named, None, arguments), *rest
        if arguments and arguments[0] is cls:
            return _rebuild, (named, make, arguments[1:]), *rest
    return reduction


def _rebuild(proxy: type, make: Any, arguments: tuple[Any, ...]) -> Any:
    """Users' saved pickles name this function, so it must keep its name and place."""
    cls = plain_class(proxy)
    return make(cls, *arguments) if make else cls(*arguments)


def _reduce_class(cls: type) -> Any:
    """Pickle by name where the name now means the stand-in. cloudpickle would fall back to copying the class."""
    if type(cls) is not RemoteClass and _JOINED_FOR in vars(cls):
        return getattr, (vars(cls)[_JOINED_FOR], "_original")
    importable = cls.__module__ != "__main__" and getattr(sys.modules.get(cls.__module__), "__file__", None)
    named = _by_its_name(cls) if importable else None
    if type(cls) is RemoteClass:
        behind = _behind(cls)
        if named is cls:
            return cls.__qualname__
        arguments = behind.written, behind.options, behind.joins, behind.earlier
        return definitions.once, (definitions.token_of(cls), _stand_in, arguments)
    return (_written, (named,)) if type(named) is RemoteClass and _behind(named).written is cls else None


def _written(proxy: type) -> type:
    return _behind(proxy).written


values.class_reducers.append(_reduce_class)
