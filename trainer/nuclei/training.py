"""Train the nucleus detector: python -m wsi_stain_trainer.nuclei.training OUTPUT.safetensors"""

import argparse
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from wsi_stain.quantification.nucleus_network import NucleusNetwork, compress_density

from .synthesis import SyntheticField, synthesize_field

CROP_SIZE = 100
MAX_SHIFT = 4
RADIUS_WEIGHT = 1.0
SHIFT_WEIGHT = 8.0
ADAM_LEARNING_RATE = 4e-3
MUON_LEARNING_RATE = 0.02
MUON_MOMENTUM = 0.95
WEIGHT_DECAY = 0.02
WARMUP_FRACTION = 0.03


def stack_fields(fields: Iterable[SyntheticField], device: str) -> Tensor:
    """Return (N, 5, H, W) in float16: the optical density of red, green and blue, the heatmap and the radius."""
    pixels, heatmaps, radii = (torch.from_numpy(np.stack(arrays)).to(device) for arrays in zip(*fields, strict=True))
    density = -torch.log10((pixels.permute(0, 3, 1, 2).half() + 1) / 241)
    return torch.cat([density, heatmaps[:, None], radii[:, None]], dim=1)


def sample_batch(dataset: Tensor, batch_size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Return network inputs, heatmaps and radii of random crops, with random orientation and color errors."""
    top, left = rng.integers(0, dataset.shape[-1] - CROP_SIZE + 1, 2)
    indices = torch.randint(len(dataset), (batch_size,), device=dataset.device)
    batch = dataset[indices, :, top : top + CROP_SIZE, left : left + CROP_SIZE].float()
    batch = batch.rot90(int(rng.integers(4)), (2, 3))
    batch = batch.flip(3) if rng.random() < 0.5 else batch
    noise = torch.randn(5, batch_size, 3, 1, 1, device=dataset.device)
    gain = torch.exp(0.2 * noise[0, :, :1] + 0.06 * noise[1])
    # The offset stands for an error in the estimate of the background color.
    offset = 0.02 * noise[2, :, :1] + 0.01 * noise[3]
    return compress_density(batch[:, :3] * gain + offset), batch[:, 3], batch[:, 4]


def compute_loss(network: NucleusNetwork, batch: tuple[Tensor, Tensor, Tensor], shift_x: int, shift_y: int) -> Tensor:
    """Return the loss on two views of a `sample_batch` result, which differ by a shift of 0 to `MAX_SHIFT` pixels.

    It sums the cross-entropy of the heatmap, the error of the log radius near the centers, and the difference
    between the views. The last keeps the count independent of where a nucleus lies on the strided grid.
    """
    size = CROP_SIZE - MAX_SHIFT
    inputs, heatmaps, radii_um = (
        torch.cat([tensor[..., :size, :size], tensor[..., shift_y : shift_y + size, shift_x : shift_x + size]])
        for tensor in batch
    )
    logits, log_radii = network(inputs.contiguous(memory_format=torch.channels_last))
    radius_error = (log_radii - radii_um[:, ::2, ::2].clamp(min=1).log()).abs()
    first, second = logits.sigmoid().chunk(2)
    shift_error = functional.mse_loss(first[:, shift_y:, shift_x:], second[:, : size - shift_y, : size - shift_x])
    return (
        functional.binary_cross_entropy_with_logits(logits, heatmaps)
        + RADIUS_WEIGHT * (heatmaps[:, ::2, ::2] ** 2 * radius_error).mean()
        + SHIFT_WEIGHT * shift_error
    )


def train_network(
    dataset: Tensor, step_count: int, batch_size: int, initial_weights: Path | None = None
) -> NucleusNetwork:
    """Return a network trained on `stack_fields` output."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = NucleusNetwork()
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, a=1)
    network.head.load_state_dict({"weight": 0.1 * network.head.weight, "bias": torch.tensor([-2.5] * 4 + [1.3])})
    if initial_weights:
        network.load_state_dict(load_file(initial_weights))
    network.to(dataset.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    hidden_weights = [layer.weight for layer in layers if layer not in (network.stem, network.head)]
    other_parameters = [value for value in network.parameters() if all(value is not w for w in hidden_weights)]
    adam = torch.optim.Adam(other_parameters, betas=(0.9, 0.98))
    momenta = list(map(torch.zeros_like, hidden_weights))
    for step in range(step_count):
        progress = step / step_count
        schedule_factor = min(progress / WARMUP_FRACTION, 1 - progress)
        adam.param_groups[0]["lr"] = ADAM_LEARNING_RATE * schedule_factor
        network.zero_grad()
        shift = rng.integers(0, MAX_SHIFT, 2).tolist()
        compute_loss(network, sample_batch(dataset, batch_size, rng), *shift).backward()
        adam.step()
        for weight, momentum in zip(hidden_weights, momenta, strict=True):
            _apply_muon_step(weight, momentum, MUON_LEARNING_RATE * schedule_factor)
    return network


@torch.no_grad()
def _apply_muon_step(weight: Tensor, momentum: Tensor, learning_rate: float) -> None:
    """Step along the orthogonalized momentum. torch.optim.Muon rejects convolution kernels."""
    assert weight.grad is not None
    direction = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MUON_MOMENTUM), MUON_MOMENTUM)
    left, _, right = torch.linalg.svd(direction.flatten(1), full_matrices=False)
    weight.mul_(1 - learning_rate * WEIGHT_DECAY).sub_((left @ right).view(weight.shape), alpha=learning_rate)


def main() -> None:
    """Synthesize the fields, train, and write the weights."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--fields", type=int, default=7000)
    parser.add_argument("--steps", type=int, default=36000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--init", type=Path, help="weights to start from")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=cv2.setNumThreads, initargs=(1,)) as executor:
        fields = list(executor.map(synthesize_field, range(arguments.fields), chunksize=16))
    dataset = stack_fields(fields, "cuda" if torch.cuda.is_available() else "cpu")
    network = train_network(dataset, arguments.steps, arguments.batch_size, arguments.init)
    save_file({key: tensor.cpu().contiguous() for key, tensor in network.state_dict().items()}, arguments.output)


if __name__ == "__main__":
    main()
