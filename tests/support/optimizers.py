"""Optimisers as users write them. They import nothing of raygnn."""

import torch


class Lion(torch.optim.Optimizer):
    """Its state has a tensor and a plain number, and its group has a running figure."""

    def __init__(self, params, lr, beta=0.9, weight_decay=0.5):
        super().__init__(params, {"lr": lr, "beta": beta, "weight_decay": weight_decay, "scale": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["scale"] *= 0.99
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                state["steps"] = state.get("steps", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 1 - group["beta"])
                rate = group["lr"] * group["scale"] * (1 + 1 / state["steps"])
                weight.mul_(1 - rate * group["weight_decay"]).sub_(rate * mean.sign())


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        return super().step() if self.steps % 5 else None


class Nested(torch.optim.SGD):
    def step(self):
        weight = self.param_groups[0]["params"][0]
        self.state[weight]["history"] = [weight.detach().clone()]


def plain(params, lr):
    return torch.optim.SGD(params, lr)


def no_optimizer(params, lr):
    return list(params)
