"""Exports the trained model's dense half, with a description of its inputs.

python examples/ship/package.py DIRECTORY ROUTER
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch
from train import make_batch, make_model

import shardbag.torch

directory, router = Path(sys.argv[1]), sys.argv[2]
checkpoint = torch.load(directory / "checkpoint.pt", mmap=True)
model = shardbag.torch.attach(make_model("meta"), router, base=checkpoint["version"])
model.load_state_dict(checkpoint["state"])

example = make_batch(4)
halves = shardbag.torch.split(model.eval(), example)
inputs, version = halves.lookup_with_version(*example)
program = torch.export.export(halves.dense, inputs, dynamic_shapes=halves.dynamic_shapes)
torch.export.save(program, directory / "dense.pt2")

description = {"version": version, "inputs": list(map(dataclasses.asdict, halves.inputs))}
(directory / "dense.json").write_text(json.dumps(description, indent=2), "utf-8")
