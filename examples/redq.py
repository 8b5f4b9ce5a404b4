"""REDQ (Chen and others, 2021) on Pendulum, with Stable-Baselines3's own critics and actor."""

import argparse

import gymnasium
import torch
from stable_baselines3.sac.policies import SACPolicy

import linstack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=15)
parser.add_argument("--updates", type=int, default=5, help="of the critics, for each step")
options = parser.parse_args()
MEMBERS, DISCOUNT, TEMPERATURE, POLYAK, RATE = 10, 0.99, 0.2, 0.005, 1e-3

torch.manual_seed(0)
world = gymnasium.make("Pendulum-v1")
spaces = world.observation_space, world.action_space
policy = SACPolicy(*spaces, lambda _: RATE, net_arch=[64, 64], n_critics=MEMBERS)
actor, optimizer = policy.actor, policy.critic.optimizer
# These hold the policy's own networks, so its optimizer and its checkpoints stay as they are.
critics = linstack.Ensemble(policy.critic.q_networks)
targets = linstack.Ensemble(policy.critic_target.q_networks)


def update_critics(
    state: torch.Tensor, action: torch.Tensor, reward: torch.Tensor, next_state: torch.Tensor
) -> float:
    with torch.no_grad():
        next_action, log_probability = actor.action_log_prob(next_state)
        pair = linstack.member_view(targets, torch.randperm(MEMBERS)[:2])
        next_values = pair(torch.cat([next_state, next_action], 1))  # (2, rows, 1)
        goal = reward + DISCOUNT * (next_values.amin(0) - TEMPERATURE * log_probability[:, None])
    values = critics(torch.cat([state, action], 1))  # (members, rows, 1)
    errors = (values - goal).square().mean((1, 2))
    optimizer.zero_grad()
    errors.sum().backward()  # The sum gives each critic its own whole gradient.
    optimizer.step()
    for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
        slow.data.lerp_(fast.data, POLYAK)
    return errors.mean().item()


def update_actor(state: torch.Tensor) -> None:
    action, log_probability = actor.action_log_prob(state)
    values = critics(torch.cat([state, action], 1))
    actor.optimizer.zero_grad()
    (TEMPERATURE * log_probability.mean() - values.mean()).backward(inputs=[*actor.parameters()])
    actor.optimizer.step()


memory, count = torch.empty(options.episodes * 200, 8), 0
for episode in range(options.episodes):
    state, total, is_over = torch.from_numpy(world.reset(seed=episode)[0]), 0.0, False
    while not is_over:
        action = actor(state[None])[0].detach()
        observation, reward, _, is_over, _ = world.step(policy.unscale_action(action.numpy()))
        next_state = torch.from_numpy(observation)
        memory[count] = torch.cat([state, action, torch.tensor([float(reward)]), next_state])
        state, total, count = next_state, total + reward, count + 1
        for _ in range(options.updates):
            batch = memory[torch.randint(count, (128,))].split([3, 1, 1, 3], 1)
            error = update_critics(*batch)
        update_actor(batch[0])
    print(f"episode {episode + 1:2}: return {total:7.1f}, squared error of the critics {error:.2f}")
