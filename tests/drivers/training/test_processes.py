"""A real run of two jax.distributed processes on loopback. Run as a script, this is one of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
import torch
from helpers import Lambda, agree, mlp, pair, same
from jax.experimental.multihost_utils import sync_global_devices
from training_models import class_loss, cnn, eager_losses, images

from torch_bridge import BridgeError, JittableModule
from torch_bridge.drivers.training import checkpoint


def problem():
    torch.manual_seed(0)
    return cnn(), [images() for _ in range(4)]


def work(address, rank, folder):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh, (model, batches) = jax.make_mesh((4,), ("data",)), problem()
    fast = JittableModule(model, mesh=mesh, sharding="fsdp")
    step = fast.train_step(class_loss, optax.sgd(0.02, 0.9))
    with pytest.raises(BridgeError, match="argument 0 differs between the processes"):
        step(*batches[rank])
    losses = [step(*batch).item() for batch in batches[:2]]
    step.save(folder / "run")
    step(*batches[0])
    step.restore(folder / "run")
    with pytest.raises(BridgeError, match="File exists"):  # Only the first process meets it.
        step.save(__file__)
    with pytest.raises(BridgeError, match="process 1 does not see the folder"):
        step.save(folder / f"own{rank}")
    with pytest.raises(BridgeError, match=r"at the steps \[0, 1\]"):
        checkpoint.save(folder / "run", {}, {"count": rank})
    step.save(folder / "a [damaged] one")
    if rank == 1:
        max(folder.glob("a*/*/arrays/ocdbt.process_1/d/*")).write_bytes(b"")
    sync_global_devices("damaged")
    with pytest.raises(BridgeError, match="is truncated"):
        step.restore(folder / "a [damaged] one")
    losses += [step(*batch).item() for batch in batches[2:]]
    with torch.no_grad():
        losses.append(class_loss(fast.eval(), *batches[0]).item())
    fast.write_back()
    losses.append(class_loss(model, *batches[0]).item())
    torch.manual_seed(rank)
    for draw in (lambda: torch.rand(()), lambda: torch.randint(2**20, ()).item()):
        noisy = Lambda(lambda m, x: x + m.draw(), draw=draw)
        noise = JittableModule(noisy, mesh=mesh)(torch.zeros(4))
        assert len(set(noise.tolist())) == 1, "each process has drawn its own number"
    step(*(part[:4] for part in batches[0]))  # A first run, with a spare of the state.
    settle_a_layout()
    (folder / f"{rank}.json").write_text(json.dumps(losses))


def settle_a_layout():
    torch.manual_seed(0)
    mesh, x = jax.make_mesh((2, 2), ("data", "model")), torch.randn(4, 4)
    fast, reference = pair(mlp(), mesh=mesh, sharding="auto")
    fast.params["0.weight"] *= 2
    with torch.no_grad():
        reference[0].weight *= 2
        agree(fast, reference, x)
    assert fast.params["0.weight"].sharding.spec == jax.sharding.PartitionSpec("model", "data")


@pytest.mark.slow
def test_two_processes_match_one_device(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    tests = Path(__file__).parents[2]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)]),
    }
    workers = [
        subprocess.Popen([sys.executable, __file__, address, rank, tmp_path], env=environment)
        for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    model, batches = problem()
    want = eager_losses(model, class_loss, torch.optim.SGD(model.parameters(), 0.02, 0.9), batches)
    want = torch.cat([want, class_loss(model.eval(), *batches[0]).expand(2)])
    for rank in "01":
        same(torch.tensor(json.loads((tmp_path / f"{rank}.json").read_text())), want)


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
