"""A small GPT, written for one device, trains data- and tensor-parallel. Only its weights' placements say so.

Run it with `meshfuser run -n 4 examples/training.py`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import meshfuser

# The axis of each weight that the tensor-parallel ranks share out.
SHARDED = {"words": 0, "query": 0, "key": 0, "value": 0, "mix": 1, "up": 0, "down": 1}
VOCABULARY, WIDTH, HEADS = 37, 16, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.before(x)
        heads = [layer(h).view(*x.shape[:2], HEADS, -1).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.between(x))))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.block, self.head = nn.Embedding(VOCABULARY, WIDTH), Block(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, targets):
        return F.cross_entropy(self.head(self.block(self.words(tokens))).flatten(0, 1), targets.flatten())


def shard(model, mesh, sharded=SHARDED):
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            axis = sharded.get(path.rpartition(".")[2], weight.ndim)
            placements = [Replicate(), Shard(axis) if axis < weight.ndim else Replicate()]
            setattr(module, name, nn.Parameter(distribute_tensor(weight.data, mesh, placements, src_data_rank=None)))
    return model


def losses(frontend=lambda model: model, mesh=None, sharded=SHARDED, steps=20):
    torch.manual_seed(0)
    model, batches = Gpt(), (torch.randint(VOCABULARY, (steps, 4, 1)) + torch.arange(9)) % VOCABULARY
    model = shard(model.to(mesh.device_type), mesh, sharded) if mesh else model
    run, optimizer = frontend(model), torch.optim.AdamW(model.parameters(), lr=1e-2)
    for batch in batches:
        pair = [batch[:, :-1].contiguous(), batch[:, 1:].contiguous()]
        if mesh:
            pair = [distribute_tensor(x, mesh, [Shard(0), Replicate()], src_data_rank=None) for x in pair]
        loss = run(*pair)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield (loss.full_tensor() if mesh else loss).item()


if __name__ == "__main__":
    size = meshfuser.Communicator.instance().size()
    mesh = meshfuser.init_device_mesh((2 - size % 2, -1), mesh_dim_names=("dp", "tp"))
    for step, (ours, eager) in enumerate(zip(list(losses(meshfuser.compile, mesh)), losses(), strict=True)):
        if mesh.get_rank() == 0:
            print(f"step {step}: loss {ours:.5f}, in one process {eager:.5f}")
