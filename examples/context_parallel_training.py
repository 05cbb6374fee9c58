"""Trains an attention layer on packed documents that are divided between the ranks.

Run it with `torchrun --nproc-per-node 2`, or alone. The losses are the same, up to rounding.
"""

import torch
import torch.distributed as dist

from fusewright import attention, distributed

with distributed.process_group() as device:
    torch.manual_seed(0)  # every rank starts with the same weights and the same batch
    project, output = torch.nn.Linear(64, 8 * 128, device=device), torch.nn.Linear(4 * 128, 64, device=device)
    sinks = torch.zeros(4, device=device, requires_grad=True)
    parameters = [*project.parameters(), *output.parameters(), sinks]
    optimizer = torch.optim.SGD(parameters, lr=5.0)
    batch = torch.randn(1, 600, 64, device=device)

    attend = distributed.ShardedAttention(attention.masks.causal_document([350, 50, 200], device=device))
    x = attend.shard(batch)  # from here on, a rank holds only its own tokens
    for step in range(3):
        with torch.autocast(device.type, torch.bfloat16):
            q, k, v = project(x).unflatten(-1, (8, 128)).split([4, 2, 2], dim=2)
            predicted = output(attend(q, k, v, sinks=sinks).flatten(2))
        loss = (predicted - x).square().sum() / batch.numel()  # this rank's term of the mean
        optimizer.zero_grad()
        loss.backward()
        for term in (loss.detach(), *(parameter.grad for parameter in parameters)):
            dist.all_reduce(term)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
