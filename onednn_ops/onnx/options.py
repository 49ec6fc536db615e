"""onnxruntime's option classes, and what we make of theirs and ours."""

import inspect
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

CPU = "CPUExecutionProvider"
# Azure's only adds operators. It heads onnxruntime's list, so libraries pick it as "the best".
ON_THE_CPU = (CPU, "AzureExecutionProvider")

Call: TypeAlias = tuple[str, tuple[object, ...]]  # a method's name and arguments
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, object]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[str, object]] | None
# Ours, onnxruntime's, or anything with some of their attributes.
AnyOptions: TypeAlias = Any

# Methods after which a model computes something else than its file says.
CHANGE_THE_MODEL = (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_active_adapter",
)
# onnxruntime's objects cannot be asked which of their methods were called; install() watches.
watched: WeakKeyDictionary[object, list[Call]] = WeakKeyDictionary()
# Nor can they list their entries, so the usual ones are asked for by name.
_USUAL_ENTRIES = (
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.set_denormal_as_zero",
    "session.use_env_allocators",
)
_said: set[str] = set()


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def get_available_providers() -> list[str]:
    return [CPU]


def _noted(method: str) -> Callable[..., None]:
    def note(self: "_Options", *args: object) -> None:
        self._calls.append((method, args))

    return note


@dataclass(slots=True, eq=False)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _calls: list[Call] = field(default_factory=list, repr=False)

    def _entry(self, method: str, key: str) -> str:
        for name, args in reversed(self._calls):
            if name == method and args[0] == key:
                return str(args[1])
        raise RuntimeError(f"{type(self).__name__} has no entry {key!r}")


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    """As onnxruntime's. A session warns, once, of each option that has no effect on it."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    add_session_config_entry = _noted("add_session_config_entry")
    add_free_dimension_override_by_name = _noted("add_free_dimension_override_by_name")
    add_free_dimension_override_by_denotation = _noted("add_free_dimension_override_by_denotation")
    add_initializer = _noted("add_initializer")
    add_external_initializers = _noted("add_external_initializers")
    add_external_initializers_from_files_in_memory = _noted(
        "add_external_initializers_from_files_in_memory"
    )
    register_custom_ops_library = _noted("register_custom_ops_library")
    add_provider = _noted("add_provider")
    add_provider_for_devices = _noted("add_provider_for_devices")
    set_provider_selection_policy = _noted("set_provider_selection_policy")
    set_provider_selection_policy_delegate = _noted("set_provider_selection_policy_delegate")
    set_ep_context_data_read_func = _noted("set_ep_context_data_read_func")
    clear_ep_context_data_read_func = _noted("clear_ep_context_data_read_func")
    set_load_cancellation_flag = _noted("set_load_cancellation_flag")

    def get_session_config_entry(self, key: str) -> str:
        return self._entry("add_session_config_entry", key)

    def has_providers(self) -> bool:
        return any("provider" in method for method, _ in self._calls)


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    """As onnxruntime's. `terminate` stops the runs that have these options, between steps."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _noted("add_run_config_entry")
    add_active_adapter = _noted("add_active_adapter")

    def get_run_config_entry(self, key: str) -> str:
        return self._entry("add_run_config_entry", key)


_DEFAULTS: dict[type, dict[str, Any]] = {
    kind: {each.name: each.default for each in fields(kind) if each.name != "_calls"}
    for kind in (SessionOptions, RunOptions)
}
# What we act on, and what asks for the way that we work anyway.
_HONOURED: dict[str, Callable[[Any], bool]] = {
    "intra_op_num_threads": lambda count: True,
    "inter_op_num_threads": lambda count: count <= 1,
    "graph_optimization_level": lambda level: level == 0,
    "log_severity_level": lambda level: level >= 2,
    "use_deterministic_compute": bool,
}


def _changed(options: AnyOptions, kind: type) -> Iterator[tuple[str, object]]:
    for name, default in _DEFAULTS[kind].items():
        value = getattr(options, name, default)
        if (value := int(value) if isinstance(default, IntEnum) else value) != default:
            yield name, value


def calls_on(options: AnyOptions) -> list[Call]:
    if isinstance(options, _Options):
        return options._calls
    return watched[options] if isinstance(options, Hashable) and options in watched else []


def refuse_changes(options: AnyOptions) -> None:
    for method, _ in calls_on(options):
        if method in CHANGE_THE_MODEL:
            raise NotImplementedError(f"the options change the model's weights, by {method}()")


def without_effect(options: AnyOptions, kind: type = SessionOptions) -> list[str]:
    changed = _changed(options, kind)
    names = [name for name, value in changed if not (name in _HONOURED and _HONOURED[name](value))]
    for method, args in calls_on(options):
        names.append(str(args[0]) if method.endswith("config_entry") else method)
    for key in _USUAL_ENTRIES if hasattr(options, "get_session_config_entry") else ():
        with suppress(RuntimeError):
            options.get_session_config_entry(key)
            names.append(key)
    return names


def thread_count(options: AnyOptions) -> int:
    """0 where the choice is left to us."""
    count = getattr(options, "intra_op_num_threads", 0) or 0
    if not hasattr(count, "__index__"):
        raise TypeError(f"intra_op_num_threads must be an integer, got {count!r}")
    return max(operator.index(count), 0)


def turns_passes_off(options: AnyOptions) -> bool:
    return int(getattr(options, "graph_optimization_level", 1)) == 0


def stop_if_told(options: AnyOptions) -> None:
    if getattr(options, "terminate", False):
        raise RuntimeError("the run was stopped, as run_options.terminate is set")


def check_run_options(options: AnyOptions) -> None:
    stop_if_told(options)
    refuse_changes(options)
    say_once(without_effect(options, RunOptions))


def read_providers(providers: Providers, settings: ProviderOptions) -> tuple[list[str], list[str]]:
    """The providers that do not mean the CPU, and the names of the options given to the rest."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    pairs = [(each, {}) if isinstance(each, str) else each for each in listed]
    given = [each for name, each in pairs if name in ON_THE_CPU] + [*(settings or ())]
    others = [name for name, _ in pairs if name not in ON_THE_CPU]
    return others, [key for each in given if isinstance(each, Mapping) for key in each]


def for_onnxruntime(options: AnyOptions) -> AnyOptions:
    """onnxruntime takes only its own."""
    if not isinstance(options, _Options):
        return options
    import onnxruntime

    kind = SessionOptions if isinstance(options, SessionOptions) else RunOptions
    theirs = getattr(onnxruntime, kind.__name__)()
    for name, value in _changed(options, kind):
        setattr(theirs, name, type(getattr(theirs, name))(value))
    for method, args in options._calls:
        getattr(theirs, method)(*args)
    return theirs


def say_once(ignored: Iterable[str]) -> None:
    if new := [name for name in dict.fromkeys(ignored) if name not in _said]:
        _said.update(new)
        warn(f"{', '.join(new)} {'has' if len(new) == 1 else 'have'} no effect in onednn_ops")


def warn(message: str) -> None:
    """The warning names the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("onednn_ops."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
