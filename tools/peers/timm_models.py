"""The peer's side of the model rows: the same classifier on timm's Swin-T. Prints its measurements as JSON."""

import argparse
import itertools
import json
from collections.abc import Callable

import numpy as np
import timm
import torch
import torch._inductor.config
from torch import nn

from tools.peers.workload import CHECKED_CALLS, CLIP_NORM, HIDDEN_DIM, LEARNING_RATE, WEIGHT_DECAY, Workload

NUM_FEATURES = 768


class Classifier(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        options = {"img_size": workload.size, "num_classes": 0, "drop_path_rate": 0.0}
        self.encoders = nn.ModuleDict(
            {stream: timm.create_model("swin_tiny_patch4_window7_224", **options) for stream in workload.streams}
        )
        self.head = nn.ModuleDict({"norm": nn.LayerNorm(NUM_FEATURES), "hidden": nn.ModuleList()})
        self.head["output"] = nn.Linear(HIDDEN_DIM if workload.three_streams else NUM_FEATURES, 2)
        self.film = None
        if workload.three_streams:
            self.head["hidden"].append(nn.Linear(NUM_FEATURES, HIDDEN_DIM))
            self.film = nn.ModuleDict({"hidden": nn.Linear(32, 64), "output": nn.Linear(64, 6 * NUM_FEATURES)})
            self.film.embedding = nn.Parameter(torch.empty(3, 32))
        self.register_buffer("mean", torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(timm.data.IMAGENET_DEFAULT_STD), persistent=False)

    def forward(self, images: dict[str, torch.Tensor], gender: torch.Tensor) -> torch.Tensor:
        pixels = {stream: ((x / 255 - self.mean) / self.std).permute(0, 3, 1, 2) for stream, x in images.items()}
        x = torch.stack([encoder(pixels[stream]) for stream, encoder in self.encoders.items()], dim=1)
        if self.film is not None:
            modulation = self.film["output"](self.film["hidden"](self.film.embedding[gender]).relu())
            gamma, beta = modulation.view(-1, 2, 3, NUM_FEATURES).unbind(1)
            x = (1 + gamma) * x + beta
        x = self.head["norm"](x.sum(dim=1))
        for layer in self.head["hidden"]:
            x = nn.functional.gelu(layer(x))
        return self.head["output"](x).float()


def load_classifier(workload: Workload, weights: str) -> Classifier:
    model = Classifier(workload)
    with np.load(weights) as stored:
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.from_numpy(stored[name]))
    return model.to(workload.device).train(workload.training)


def build_call(workload: Workload, weights: str, compile_mode: str | None) -> Callable[[], torch.Tensor]:
    model, on_gpu = load_classifier(workload, weights), workload.device == "cuda"
    inputs = workload.make_inputs()
    images, gender, labels = torch.utils._pytree.tree_map(lambda a: torch.from_numpy(a).to(workload.device), inputs)
    if on_gpu:
        model.to(memory_format=torch.channels_last)
        if not workload.training:
            model.encoders.to(getattr(torch, workload.dtype))
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=on_gpu
    )
    if compile_mode:
        torch._inductor.config.freezing = not (workload.training or on_gpu)
        # The encoders share one compiled graph, which takes a third of the time to compile.
        for module in model.encoders.values() if on_gpu else [model]:
            module.compile(mode=compile_mode, dynamic=False)

    def run_step() -> torch.Tensor:
        with (
            torch.set_grad_enabled(workload.training),
            torch.autocast(workload.device, torch.bfloat16, workload.dtype == "bfloat16", cache_enabled=False),
        ):
            logits = model(images, gender)
        if workload.training:
            nn.functional.cross_entropy(logits, labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return logits.detach()

    return run_step


def capture_cuda_graph(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """After `CHECKED_CALLS` warm-up calls, replays the whole of `call`, the optimizer included, as one CUDA graph."""
    graph, call_indices, outputs = torch.cuda.CUDAGraph(), itertools.count(), []

    def replay_graph() -> torch.Tensor:
        index = next(call_indices)
        if index < CHECKED_CALLS:
            return call()
        if index == CHECKED_CALLS:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                outputs.append(call())
        graph.replay()
        return outputs[0]

    return replay_graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Workload.from_json)
    parser.add_argument("weights")
    parser.add_argument("--sdpa", action="store_true")
    parser.add_argument("--compile", metavar="MODE")
    parser.add_argument("--cuda-graph", action="store_true")
    args = parser.parse_args()
    workload = args.workload
    timm.layers.set_fused_attn(args.sdpa, experimental=args.sdpa)
    torch.backends.cudnn.benchmark = True
    if args.cuda_graph:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    call = build_call(workload, args.weights, args.compile)
    result = workload.measure(capture_cuda_graph(call) if args.cuda_graph else call, lambda x: x.numpy(force=True))
    if workload.device == "cuda":
        result["peak_mb"] = torch.cuda.max_memory_allocated() / 2**20

    def build_matmul(size: int) -> Callable[[], object]:
        matrix = torch.rand(size, size)
        return lambda: matrix @ matrix

    print(json.dumps(result | workload.measure_matmul_rate(build_matmul)))


if __name__ == "__main__":
    main()
