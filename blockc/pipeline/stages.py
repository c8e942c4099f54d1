"""From a spec file to a checked bundle."""

import os
from pathlib import Path

from blockc.check import Subject, check_bundle, compare, expect
from blockc.errors import InputError
from blockc.ir import build_graph, run_passes
from blockc.lowering import choose_target, lower
from blockc.pipeline.capacity import require_capacity
from blockc.pipeline.describe import draft_manifest, signature_of
from blockc.pipeline.publish import staged
from blockc.progress import Progress, silent
from blockc.runtime.bundle import GRAPH, PROBES, Bundle, open_bundle, write_manifest
from blockc.runtime.replay import save_probes
from blockc.spec import Settings, read_spec
from blockc.weights import load_weights


def compile(
    spec: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    target: str | None = None,
    dtype: str | None = None,
    set: Settings = (),
    against: Subject | None = None,
    fuse: bool = True,
    progress: Progress = silent,
) -> Bundle:
    """Build an engine from a spec, check it against the PyTorch reference, and write it as a bundle.

    Args:
        spec: The YAML file.
        output: The bundle's folder. Default: `build/NAME`. It changes only if the check passes.
        weights: A checkpoint file, folder or Hugging Face id, in place of `weights.source`.
        target: `cpu` or `onnx`. Default: the best that runs on this machine.
        dtype: The precision to compute in. Default: the target's.
        set: Overrides of spec keys, such as `{"block.attention.heads": 4}`.
        against: Your own module or function, or an `.npz` file of its inputs and outputs.
        fuse: If False, emit only plain operators that older runtimes load.
        progress: Called with the stage's name, the steps done and the steps in all.

    Raises:
        InputError: The spec, checkpoint or an option is wrong.
        CheckError: The engine differs from the reference, or the reference from `against`.
        MachineError: This machine lacks something that the build needs.
    """
    file = read_spec(spec, set, weights)
    backend, dtype = choose_target(target, dtype, fuse)
    destination = Path("build", file.spec.name) if output is None else Path(output)
    if against is not None and file.written.weights.source is None:
        remedy = "save your model's state dict, and give it as `weights.source` or `--weights`"
        raise InputError("the spec has random weights, so it cannot match your model", remedy)
    require_capacity(file, destination)

    with staged(destination) as folder:
        progress("Reading the weights", 0, 1)
        loaded = load_weights(file)
        graph = run_passes(build_graph(file.spec, loaded.parameters), backend.passes)
        signature = signature_of(file.spec, graph)
        comparison = (
            None if against is None else compare(file, loaded.parameters, signature, against, progress)
        )

        lowered = lower(graph, backend)
        lowered.save(folder / GRAPH, progress)
        expected = expect(file, loaded.parameters, progress)
        save_probes(folder / PROBES, expected.stored(signature))
        progress("Hashing the files", 0, 1)
        draft = draft_manifest(folder, file, loaded, graph, backend.name, dtype, lowered.fusions, comparison)
        write_manifest(folder, draft)

        manifest = draft.model_copy(update={"check": check_bundle(open_bundle(folder), expected, progress)})
        write_manifest(folder, manifest)
        if loaded.source:
            loaded.source.require_unchanged()
    return Bundle(destination, manifest)
