"""transformers, as the authority on what a published model's files mean. A model's own code never runs."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yields transformers with logging and progress bars off. The import takes seconds, so it is lazy."""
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
    """The config object for the content of config.json, or None if transformers has no such `model_type`."""
    if (kind := str(settings.get("model_type"))) not in transformers.CONFIG_MAPPING:
        return None
    # `auto_map` and the `_implementation` keys can name code, or kernels on the hub.
    own = {key: x for key, x in settings.items() if key != "auto_map" and "_implementation" not in key}
    return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(own))
