"""Random forward passes, for testing what a back end makes of an op list."""

import torch

from tests.builders import randn, random_affine, random_transform

WIDTH = 64

# Runs of ops that some back end fuses, so that a pass has many, and with the wrong operands too.
PHRASES = ["scale add norm", "add norm", "activate prepare", "linear linear", "communicate", "scale", "norm", "rotate"]


def describe(op_list):
    return " ".join(type(op).__name__ for op in op_list.ops)


def random_pass(ops, rng, *, num_ops):
    """A pass on `batch.hidden`. Each operand is mostly the last result, or else any earlier one."""
    weight = randn(WIDTH, seed=1).to(ops.device)
    frequencies = torch.logspace(0, -2, 8).to(ops.device)
    transform = random_transform(WIDTH, hadamard=16).to(ops.device)
    layers = [ops.load(random_affine(2 * WIDTH, WIDTH, bits, 32)) for bits in (3, 4)]

    script = []
    while len(script) < num_ops:
        for name in rng.choice(PHRASES).split():
            count = len(script) + 1
            first, second = (count - 1 if rng.random() < 0.6 else rng.randrange(count) for _ in range(2))
            if name == "linear" and script and script[-1][0] == "linear":
                first = script[-1][1]
            script.append((name, first, second, rng.randrange(2)))
    kept = rng.sample(range(len(script)), len(script) // 4)

    def forward(batch):
        angles = ops.rotary_angles(batch.positions, frequencies, 1.0)
        values = [batch.hidden]
        for name, first, second, choice in script:
            x, y = values[first], values[second]
            match name:
                case "scale":
                    out = ops.scale(x, 0.3)
                case "add":
                    out = ops.add(x, y)
                case "norm":
                    out = ops.norm(x, weight, None, eps=1e-5, center=bool(choice))
                case "activate":
                    out = ops.activate(x, "silu", y if choice else None)
                case "prepare":
                    out = ops.prepare(x, transform)
                case "rotate":
                    out = ops.rotate(x, angles, 16)
                case "linear":
                    out = ops.linear(x, layers[choice]).chunk(2, dim=1)[choice]
                case "communicate":
                    out = ops.communicate(ops.scale(x, 0.5), torch.Tensor.neg_)
            values.append(out)
        total = values[-1]
        for index in kept:
            total = ops.add(total, values[index])
        return total

    return forward
