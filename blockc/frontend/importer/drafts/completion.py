"""From a draft and the user's own model to a spec that is proved to match it."""

import json
from bisect import bisect
from collections.abc import Mapping, Sequence

from blockc.bundle.manifest import Comparison
from blockc.driver.describe import signature_for
from blockc.errors import CheckError, InputError, Problem
from blockc.frontend.importer.drafts.draft import Edit, edited
from blockc.frontend.importer.drafts.search import Load, Search, as_edit
from blockc.frontend.importer.layers import Section
from blockc.progress import silent
from blockc.verify.against import Mismatch, Subject, compare, require_subject
from blockc.verify.golden import record
from blockc.verify.input_generator import InputGenerator
from blockc.verify.rows import rows_of

_MAX_CORRECTIONS = 3
_LONGEST_TRIED = 2048


def complete(
    draft: Section, choices: Mapping[str, Sequence[Edit]], load: Load, subject: Subject
) -> tuple[Section, Comparison]:
    require_subject(subject)
    search = Search(draft, choices, load, subject)
    data = _within_the_models_limit(_without_needless_ignores(search.run()), load, subject)
    corrections = 0
    while True:
        file, parameters = load(data)
        limit = file.spec.limits.sequence
        try:
            comparison = compare(file, parameters, signature_for(file.spec, parameters), subject, silent)
        except Mismatch as mismatch:
            # The search saw only short rows, on which a wide window leaves no trace.
            cure = (
                as_edit(mismatch.cure)
                if mismatch.cure
                else search.window_seen(data, min(limit, _LONGEST_TRIED))
            )
            if not cure or (corrections := corrections + 1) > _MAX_CORRECTIONS:
                raise _no_spec_matches(mismatch.problems[0], data) from None
            data = edited(data, [cure])
            continue
        if not (callable(subject) or file.spec.patches) and comparison.longest < limit:
            # A recording says nothing of longer rows, on which the model may have a window.
            data = edited(data, [{("limits", "sequence"): comparison.longest}])
        return data, comparison


def _without_needless_ignores(data: Section) -> Section:
    """The draft ignores each tensor that had no certain place, and the search may have found one."""
    layout = data["weights"]["layout"]
    mapped = {x if isinstance(x, str) else x["name"] for x in layout["map"].values()}
    left = [name for name in layout.get("ignore", []) if not {name, name.rpartition(".")[0]} & mapped]
    return edited(data, [{("weights", "layout", "ignore"): left or None}])


def _within_the_models_limit(data: Section, load: Load, subject: Subject) -> Section:
    """A module may fail on long rows, for want of rotary frequencies or a mask. The spec gets its limit."""
    file, parameters = load(data)
    signature = signature_for(file.spec, parameters)

    def fails(length: int) -> bool:
        assert callable(subject)
        try:
            record(
                subject, rows_of(InputGenerator(signature, seed=6).make("long", ["1" * length])), signature
            )
        except InputError:
            return True
        return False

    limit = file.spec.limits.sequence
    if not callable(subject) or file.spec.patches or not fails(min(limit, _LONGEST_TRIED)):
        return data
    return edited(
        data, [{("limits", "sequence"): bisect(range(1, min(limit, _LONGEST_TRIED)), False, key=fails)}]
    )


def _no_spec_matches(mismatch: Problem, nearest: Section) -> CheckError:
    values = {key: nearest[key] for key in ("positions", "block", "head") if key in nearest}
    return CheckError(
        f"no values for the draft's blanks make it match your model. With the nearest, {mismatch.cause}",
        "check that the checkpoint holds this model's weights, and that the model masks no id by itself. "
        "Otherwise it may have a part that a spec lacks, or that a draft does not look for. "
        f"Import without `against`, and go on by hand from the nearest values: {json.dumps(values)}",
    )
