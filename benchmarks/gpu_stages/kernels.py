"""Stage: every kernel against the reference, by the cases of `nybble doctor`."""

import torch

from gpu_stages.job import Job
from nybble_kernels.doctor.cases import cases
from nybble_kernels.doctor.checks import check_case, model_width


def prepare(job: Job) -> None:
    """Check this part's cases in each type."""
    for dtype_name in job.sizes.checked_dtypes:
        ops = job.backend(getattr(torch, dtype_name))
        for case in job.share(list(cases(model_width(ops)))[:: job.sizes.case_stride]):
            name = f"{case.name}, {case.num_tokens} tokens, {dtype_name}"
            job.log(name)
            result = check_case(ops, case, bandwidth=None)
            failure = result.failure
            if failure and result.error is not None:
                failure += f" by {result.error:.1e}, and the limit is {result.tolerance:.1e}"
            job.check(name, failure, error=result.error, tolerance=result.tolerance)
