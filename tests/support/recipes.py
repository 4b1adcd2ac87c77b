"""The launches and the kernels of a plan from `tw.explain`, on the most ordinary tensors that fit it."""

from tilewright.lowering.engine import lower
from tilewright.measure.precompile import example_job
from tilewright.spec.plan import Request


def variants_of(plan):
    return example_job(plan).variants


def example_recipe(plan, sms=None):
    return lower(*example_job(plan)._replace(request=Request(sms)))
