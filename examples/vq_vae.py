"""Trains a small VQ-VAE on patches of scikit-image's photographs, and draws what it has learned."""

import argparse
from importlib.resources import files
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
import torch
from skimage.io import imread
from torch import Tensor, nn

from torchpq.nn import VectorQuantizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
PATCH, CHANNELS, WIDTH = 16, 16, 32
OURS, PEER = "torchpq", "vector-quantize-pytorch"


def patches(stride: int, is_held_out: bool) -> Tensor:
    """uint8 `[N, 3, PATCH, PATCH]`. Every fourth band of 64 lines of a photograph is held out."""
    bands = []
    for name in PHOTOS:
        photo = torch.from_numpy(imread(str(files("skimage.data") / name))[..., :3])
        for number, band in enumerate(photo.split(64)):
            if (number % 4 == 1) == is_held_out and len(band) >= PATCH:
                bands.append(band.unfold(0, PATCH, stride).unfold(1, PATCH, stride).flatten(0, 1))
    return torch.cat(bands).to(DEVICE)


class Peer(nn.Module):
    """vector-quantize-pytorch with its k-means start and expiry on, and otherwise as ours."""

    def __init__(self, size: int, stages: int, decay: float) -> None:
        from vector_quantize_pytorch import ResidualVQ

        super().__init__()
        self.layer = ResidualVQ(
            dim=CHANNELS,
            codebook_size=size,
            num_quantizers=stages,
            decay=decay,
            commitment_weight=0.25,
            kmeans_init=True,
            dead_code_threshold_ratio=0.1,
            rotation_trick=False,
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        quantized, indices, losses = self.layer(x.flatten(2).mT)
        return quantized.mT.reshape(x.shape), indices, losses.mean()


class Autoencoder(nn.Module):
    """A patch becomes 4 x 4 vectors."""

    def __init__(self, library: str, size: int, stages: int, decay: float) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, WIDTH, 4, 2, 1), nn.ReLU(), nn.Conv2d(WIDTH, CHANNELS, 4, 2, 1)
        )
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(CHANNELS, WIDTH, 4, 2, 1),
            nn.ReLU(),
            nn.ConvTranspose2d(WIDTH, 3, 4, 2, 1),
        )
        if library == OURS:
            self.quantizer = VectorQuantizer(CHANNELS, size, stages=stages, decay=decay, axis=1)
        else:
            self.quantizer = Peer(size, stages, decay)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        quantized, indices, loss = self.quantizer(self.encoder(x - 0.5))
        return self.decoder(quantized) + 0.5, indices, loss


def trained(model: Autoencoder, data: Tensor, steps: int, seed: int) -> Autoencoder:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    order = torch.randint(len(data), (steps, 64), generator=torch.Generator().manual_seed(seed))
    for chosen in order.to(DEVICE):
        x = data[chosen] / 255
        output, _, loss = model(x)
        optimizer.zero_grad()
        (nn.functional.mse_loss(output, x) + loss).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def judged(model: Autoencoder, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The reconstructions, and how often each codeword is used, `[stages, size]`."""
    output, indices, _ = model(x)
    return output, torch.stack([own.bincount(minlength=size) for own in indices.flatten(0, -2).T])


def draw(x: Tensor, output: Tensor, uses: Tensor, path: Path) -> None:
    figure, (top, bottom) = plt.subplots(2, figsize=(8, 5), layout="constrained")
    shown = x.std((2, 3)).mean(1).argsort(descending=True)[: len(x) // 4 : len(x) // 48][:12]
    pairs = nn.functional.pad(torch.stack([x[shown], output[shown]]), (1, 1, 1, 1), value=1)
    top.imshow(pairs.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).clamp(0, 1).cpu())
    top.set(title="Held-out patches, and their reconstructions", xticks=[], yticks=[])
    for stage, own in enumerate(uses.cpu(), 1):
        bottom.plot(own.sort(descending=True).values, label=f"stage {stage}")
    bottom.set(xlabel="Codewords, by use", ylabel="Held-out vectors", yscale="symlog", ylim=0)
    bottom.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    plt.close(figure)


def main(argv: list[str] | None = None) -> dict:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[4])
    parser.add_argument("--codewords", type=int, default=256)
    parser.add_argument("--decay", type=float, default=0.99)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--compare", action="store_true", help=f"also train with {PEER}")
    parser.add_argument("--picture", type=Path, default=Path("build/vq_vae.png"))
    args = parser.parse_args(argv)

    data, held_out, results = patches(4, False), patches(PATCH, True) / 255, {}
    print(f"{len(data):,} patches to train on, {len(held_out):,} held out ({DEVICE})")
    for stages in args.stages:
        for library in [OURS, PEER] if args.compare else [OURS]:
            errors, in_use = [], []
            for seed in range(args.seeds):
                torch.manual_seed(seed)
                model = Autoencoder(library, args.codewords, stages, args.decay).to(DEVICE)
                model = trained(model, data, args.steps, seed)
                output, uses = judged(model, held_out, args.codewords)
                errors.append(nn.functional.mse_loss(output, held_out).item())
                in_use.append(int(uses.count_nonzero()))
                if library == OURS and seed == 0:
                    draw(held_out, output, uses, args.picture)
            results[library, stages] = {"error": mean(errors), "in use": mean(in_use)}
            each = ", ".join(f"{error:.6f}" for error in errors)
            print(
                f"{library}, stages={stages}: held-out error {mean(errors):.6f} ({each}), "
                f"{mean(in_use):.1f} of {uses.numel()} codewords in use"
            )
    print(f"Saved {args.picture}")
    return results


if __name__ == "__main__":
    main()
