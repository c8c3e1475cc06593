"""From a kernel's Python function to code that this process can call."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from onnxgrad.codegen import disk_cache
from onnxgrad.codegen.kernel import Kernel
from onnxgrad.codegen.target import Target, host_architecture, host_targets

#: Writes a kernel. It is hashable, and equal definitions write equal code.
Definition: TypeAlias = Callable[[Kernel], None]

_PLACEHOLDER = "kernel_name"
_lock = threading.Lock()
_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@dataclass(frozen=True, eq=False)
class Compiled:
    address: int
    positions: dict[str, int]  #: Where each named argument goes.
    words: int


@cache
def compile_kernel(definition: Definition, target: Target) -> Compiled:
    kernel = Kernel(target)
    definition(kernel)
    source = kernel.source(_PLACEHOLDER)
    identity = f"{llvm.llvm_version_info} {_triple(target)} {target.cpu}\n{source}"
    name = "k" + hashlib.sha256(identity.encode()).hexdigest()[:40]
    with _lock:
        if name not in _addresses:
            code = disk_cache.read(name)
            if code is None:
                code = _machine(target).emit_object(_module(kernel.source(name), target))
                disk_cache.write(name, code)
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            _addresses[name] = _linker().get_function_address(name)
    return Compiled(_addresses[name], kernel.positions, kernel.words)


def emit_assembly(definition: Definition, target: Target) -> str:
    """Compile for any target, also one that this machine cannot run."""
    kernel = Kernel(target)
    definition(kernel)
    with _lock:
        return str(_machine(target).emit_assembly(_module(kernel.source(_PLACEHOLDER), target)))


def _module(source: str, target: Target) -> Any:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = _triple(target)
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    # Kernels are vectorised and hoisted as written; only their variables need to become registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(_machine(target), llvm.PipelineTuningOptions(0)))
    return module


def _triple(target: Target) -> str:
    if target.architecture == host_architecture():
        return str(llvm.get_process_triple())
    return f"{target.architecture}-unknown-linux-gnu"


def _new_machine(target: Target) -> Any:
    if target.architecture == host_architecture():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        cpu=target.cpu, opt=2, jit=True
    )


_machine = cache(_new_machine)


@cache
def _linker() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_targets()[0]))
    # Worker threads may still be in its code when the interpreter exits, so it is never freed.
    engine._dispose = lambda: None
    return engine
