"""Times training steps on real activations: of models at the start, and after they have trained.

The tables are the RAND Health Insurance Experiment's (from statsmodels) and the UCI handwritten
digits (from scikit-learn). The critics are those of Stable-Baselines3's SAC on Pendulum-v1.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linstack

from . import machine, report, timing
from .candidate import OURS, Candidate, Case
from .tables.critics import ByHand
from .tables.steps import Loss, squared_error, trained

BATCH = 256


class Moment(NamedTuple):
    """A model at one point of its training, with a batch of its data."""

    name: str
    steps: int
    plain: nn.Module
    x: Tensor
    loss: Loss
    peer: Candidate


def _standardised(values: np.ndarray) -> Tensor:
    return torch.tensor((values - values.mean(0)) / (values.std(0) + 1e-6), dtype=torch.float32)


def _randhie() -> tuple[Tensor, int, Callable[[Tensor], Loss]]:
    """20,190 rows of nine features, and the logarithm of the visits to a doctor."""
    from statsmodels.datasets import randhie

    data = randhie.load_pandas()
    target = _standardised(np.log1p(data.endog.to_numpy()))[:, None, None]
    return _standardised(data.exog.to_numpy()), 1, lambda rows: squared_error(target[rows])


def _digits() -> tuple[Tensor, int, Callable[[Tensor], Loss]]:
    """1,797 rows of 64 pixels, in ten classes."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)

    def loss_on(rows: Tensor) -> Loss:
        target = torch.tensor(labels)[rows, None]
        return lambda y: F.cross_entropy(y.mT, target.expand(y.shape[:2]))

    return _standardised(pixels), 10, loss_on


TABLES = {"randhie": _randhie, "digits": _digits}


def _tabm(table: str, arch_type: str, width: int, steps: int) -> Iterator[Moment]:
    """It trains with the optimizer's settings from the package's own example."""
    from tabm import TabM

    features, outputs, loss_on = TABLES[table]()
    plain = TabM.make(
        n_num_features=features.shape[1], d_out=outputs, d_block=width, arch_type=arch_type
    )
    model = linstack.accelerate(copy.deepcopy(plain))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=3e-4, fused=True)
    for step in range(steps + 1):
        rows = torch.randint(len(features), (BATCH,))
        x, loss = features[rows], loss_on(rows)
        if step in (0, steps):
            plain.load_state_dict(model.state_dict())
            peer = trained(copy.deepcopy(plain), loss, x)
            with torch.random.fork_rng():  # The timing draws as many numbers as it has time for.
                yield Moment(f"{arch_type} {width}, {table}", step, plain, x, loss, peer)
        optimizer.zero_grad()
        loss(model(x)).backward()
        optimizer.step()


def _critics(count: int, steps: int) -> Iterator[Moment]:
    from stable_baselines3 import SAC

    agent = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"n_critics": count}, seed=0)
    linstack.accelerate(agent)
    for more in (agent.learning_starts, steps):
        agent.learn(more, reset_num_timesteps=False)
        batch = agent.replay_buffer.sample(BATCH)
        x = torch.cat([batch.observations, batch.actions], 1)[:, None]
        with torch.no_grad():
            after = batch.next_observations
            values = torch.cat(agent.critic_target(after, agent.actor(after)), 1)
            target = batch.rewards + agent.gamma * values.amin(1, keepdim=True)
        critics = [nn.Sequential(*copy.deepcopy(critic)) for critic in agent.critic.q_networks]
        peer = trained(ByHand(critics), squared_error(target), x)
        name, done = f"{count} SAC critics", agent.num_timesteps - agent.learning_starts
        stacked, loss = linstack.stack(critics), squared_error(target[:, None])
        with torch.random.fork_rng():
            yield Moment(name, done, stacked, x, loss, peer)


def _share_of_zeros(model: nn.Module, x: Tensor) -> float:
    """Among the inputs of all linear layers but the first, in training mode."""
    model, shares = copy.deepcopy(model).train(), []
    for module in model.modules():
        if "Linear" in type(module).__name__:
            module.register_forward_pre_hook(
                lambda _, inputs: shares.append((inputs[0] == 0).float().mean().item())
            )
    model(x)
    return statistics.mean(shares[1:])


def _measure(moment: Moment, seconds: float) -> tuple[list[str], float]:
    name, steps, plain, x, loss, peer = moment
    ours = trained(linstack.accelerate(copy.deepcopy(plain)), loss, x)
    exact = copy.deepcopy(plain).double().eval()
    timing.check(name, ours, Case({}, lambda x: loss(exact(x)), 0))
    candidates = {OURS: ours, "peer": peer}
    for candidate in candidates.values():  # Steps on one batch must not change the activations.
        candidate.optimizer.param_groups[0]["lr"] = 0.0
    times = timing.median_seconds(candidates, "train", seconds, 9, burst=0.05)
    ratio, zeros = times["peer"] / times[OURS], _share_of_zeros(plain, x)
    return [name, f"{steps:,}", f"{zeros:.0%}", f"{1e3 * times[OURS]:.3g}", f"{ratio:.2f}"], ratio


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks trained", description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=400, help="that each TabM trains for")
    add("--agent-steps", type=int, default=4000, help="that each agent trains for")
    add("--seconds", type=float, default=1, help="for each candidate")
    add("--intel-paths", action="store_true", help="as for the tables")
    add("--output", type=Path, help="by default in results/")
    options = parser.parse_args()
    machine.rerun_if_asked(options.intel_paths)
    groups = {
        "TabM on randhie, over the plain package": [
            _tabm("randhie", arch_type, width, options.steps)
            for arch_type in ("tabm", "tabm-mini")
            for width in (128, 256, 512)
        ],
        "TabM on digits, over the plain package": [_tabm("digits", "tabm", 256, options.steps)],
        "Critics, over baddbmm": [_critics(count, options.agent_steps) for count in (2, 10)],
    }
    parts = machine.describe(torch.device("cpu"), torch.float32)
    for title, runs in groups.items():
        lines, ratios = [], []
        for run in runs:
            torch.manual_seed(0)
            own_lines, own_ratios = zip(*(_measure(m, options.seconds) for m in run), strict=True)
            lines += own_lines
            ratios.append(own_ratios)
        start, end = (statistics.geometric_mean(each) for each in zip(*ratios, strict=True))
        table = report.markdown(["model", "steps", "zeros", "step, ms", "ratio"], lines)
        parts.append(f"{title}\n\n{table}\n\nGeometric means: {start:.2f}, and then {end:.2f}")
        print(parts[-1], end="\n\n", flush=True)
    name = "trained" + "-intel-paths" * options.intel_paths + ".md"
    output = options.output or Path("results", name)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n\n".join(parts) + "\n")
    print(f"Saved {output}")
