"""transformers, as the authority on what a published model's files mean. It never runs a model's own code."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The module, without its advice and progress bars. It is imported only now, since that takes seconds."""
    import transformers

    logging: Any = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def transformers_config(transformers: Any, settings: Mapping[str, Any]) -> Any:
    """From the content of config.json. None if transformers has no such `model_type`."""
    if (kind := str(settings.get("model_type"))) not in transformers.CONFIG_MAPPING:
        return None
    # These can name code, or kernels on the hub.
    own = {key: x for key, x in settings.items() if key != "auto_map" and "_implementation" not in key}
    return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(own))
