"""The passes on a graph that no model stands behind."""

from exporter.passes.pipeline import Job, Settings, passes_for, run_passes
from exporter.targets.table import TARGETS


def with_passes(model, target, **settings):
    """Changes the model in place, and returns the notes."""
    chosen = Settings(target=TARGETS[target], opset_version=model.opset_imports[""], **settings)
    return run_passes(Job(model, chosen, None), passes_for(chosen)).notes


def legalize(model, target):
    return with_passes(model, target, optimize=False)
