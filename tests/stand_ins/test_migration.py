"""GPU bundles that the released blockc wrote, built and run through today's runners, on stand-ins."""

import numpy as np
import pytest

import blockc
from tests.support import MASK, needs_rtx, on_this_cpu
from tests.support.released import BUNDLES, write_released_bundles

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]


@needs_rtx
def test_they_build_and_load(tmp_path):
    names = [name for name in BUNDLES if name.startswith(("tensorrt", "cuda"))]
    write_released_bundles(tmp_path, names)
    for name in names:
        engine = blockc.load(blockc.build(name))
        inputs = {"input_ids": MASK * 7, "attention_mask": MASK}
        np.testing.assert_equal(engine.run(**inputs), on_this_cpu(engine.bundle).run(**inputs))
