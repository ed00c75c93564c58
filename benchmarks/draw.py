"""Time `draw` beside `torchviz.make_dot`, from a live graph to finished SVG.

python benchmarks/draw.py [--sizes 100 1000 10000] [--layers 12] [--repeats 3]
"""

import argparse
import contextlib
import io
import re
import sys
import time

import torch
from torch import nn
from torchviz import make_dot

from gradclinic import draw
from gradclinic.graph import show_dot


def chain(operations):
    hidden = weight = torch.ones(8, requires_grad=True)
    for _ in range(operations // 2):
        hidden = hidden.sin().tanh()
    return hidden, {"weight": weight}


def transformer(layers):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), layers)
    return net(torch.rand(2, 16, 64)).sum(), dict(net.named_parameters())


def torchviz(output, names):
    # The same Graphviz lays out both. Its warning about large graphs would break the table.
    with contextlib.redirect_stderr(io.StringIO()):
        return show_dot(make_dot(output, names))


def measure(show, graph, repeats):
    """The best time in seconds, and the picture's size at its natural font size."""
    times = []
    while len(times) < repeats and sum(times) < 10:
        start = time.perf_counter()
        svg = show(*graph).svg
        times.append(time.perf_counter() - start)
    # torchviz shrinks a large graph to a page. Its innermost viewBox and scale undo that.
    width, height = map(float, re.findall(r'viewBox="\S+ \S+ (\S+) (\S+)"', svg)[-1])
    scale = float(found[1]) if (found := re.search(r'transform="scale\(([\d.]+)', svg)) else 1
    return min(times), f"{width / scale:,.0f} × {height / scale:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000, 10000])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    graphs = {f"chain of {size:,} operations": chain(size) for size in options.sizes}
    graphs[f"{options.layers}-layer transformer"] = transformer(options.layers)

    print("| graph | draw | torchviz | torchviz / draw | size of draw | size of torchviz |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, graph in graphs.items():
        ours, our_size = measure(draw, graph, options.repeats)
        mark, limit = "", sys.getrecursionlimit()
        try:
            theirs, their_size = measure(torchviz, graph, options.repeats)
        except RecursionError:
            mark = "†"
            sys.setrecursionlimit(limit + 2 * max(options.sizes) + 100 * options.layers)
            theirs, their_size = measure(torchviz, graph, options.repeats)
            sys.setrecursionlimit(limit)
        peer = f"{theirs:.3f} s{mark} | {theirs / ours:.1f}×"
        print(f"| {name} | {ours:.3f} s | {peer} | {our_size} | {their_size} |", flush=True)
    print("\n† raises RecursionError as it comes; timed with Python's recursion limit raised.")


if __name__ == "__main__":
    main()
