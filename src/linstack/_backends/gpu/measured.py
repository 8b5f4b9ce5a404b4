"""Where Triton's kernels were measured to beat torch's operators, forward and in training.

`python -m benchmarks.gpu.summary --select` writes `WINS` from the runs in benchmarks/gpu/runs.
"""

from typing import NamedTuple


class Region(NamedTuple):
    least_work: int  # In multiply-adds of the forward pass.
    least_width: int
    most_inputs: int

    def holds(self, work: int, inputs: int, outputs: int) -> bool:
        # Only aligned widths are measured. With others, Triton cannot load several values at once.
        fits = min(inputs, outputs) >= self.least_width and inputs <= self.most_inputs
        return work >= self.least_work and fits and inputs % 16 == outputs % 4 == 0


# The key is the compute capability, the precision and the kind of call.
WINS: dict[tuple[tuple[int, int], str, str], Region] = {}
