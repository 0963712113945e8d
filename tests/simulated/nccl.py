"""A process group that holds its callers to NCCL's rules, and whose results are poison until they are waited for."""

import os
import sys
from functools import partial, reduce

import torch
import torch.distributed as dist

from tests.simulated import NAME as DEVICE
from tests.simulated.network import Network

NAME = "simulated_nccl"
REDUCTIONS = {"SUM": torch.add, "AVG": torch.add, "MAX": torch.maximum, "MIN": torch.minimum, "PRODUCT": torch.mul}
_unfinished = set()  # NCCL's works keep their tensors until they are waited for


def _raw(x):
    """The bytes of a device tensor, as an array over the same memory."""
    with torch._C._DisableTorchDispatch():
        return (
            torch.ops.simulated.on_host(x.detach()).reshape(-1).view(torch.uint8).numpy() if x.numel() else bytearray()
        )


def _fill(x, data):
    memoryview(_raw(x))[:] = data


def _reduced(parts, dtype, op):
    if not parts[0]:
        return b""
    name = next(name for name in REDUCTIONS if op == getattr(dist.ReduceOp, name))
    with torch._C._DisableTorchDispatch():
        total = reduce(REDUCTIONS[name], (torch.frombuffer(bytearray(part), dtype=dtype) for part in parts))
        return (total / len(parts) if name == "AVG" else total).view(torch.uint8).numpy().tobytes()


def _require(condition, message):
    if not condition:
        raise dist.DistBackendError(message)


class Work(dist.Work):
    def __init__(self, future, finish, event, tensors):
        super().__init__()
        self._future, self._finish, self._event, self._tensors = future, finish, event, tensors
        _unfinished.add(self)

    def wait(self, timeout=None):
        if self._finish is not None:
            _unfinished.discard(self)
            self._finish(self._future.result())
        torch.accelerator.current_stream().wait_event(self._event)
        self._future = self._finish = self._tensors = None
        return True

    def is_completed(self):
        return self._future is None or self._future.done()


class _Batched(dist.Work):
    """One send or receive of a batch, which starts when the batch is whole."""

    def __init__(self, started):
        super().__init__()
        self._started = started

    def wait(self, timeout=None):
        return self._started[0].wait()


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = True  # so torch tells the ranks that are left out of a new group, as it does for NCCL
    supports_coalescing = False

    def __init__(self, options, _):
        super().__init__(options.group_rank, options.group_size)
        self._name, self._timeout = options.group_id, options.timeout.total_seconds()
        self._ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
        self._stream, self._batch, self._started = None, [], []
        if not options.global_ranks_in_group:
            self._network = Network(options.store, options.group_rank)
            return
        self._network = dist.group.WORLD._network
        if dist.group.WORLD.bound_device_id:
            dist.group.WORLD.perform_nocolor_split(None)

    def getBackendName(self):
        return NAME

    def getGroupName(self):
        return self._name

    def setGroupName(self, name):
        self._name = name

    def getGroupDesc(self):
        return self._description

    def setGroupDesc(self, description):
        self._description = description

    def _get_backend(self, device):
        return self

    @property
    def _device_types(self):
        return [torch.device(DEVICE)]

    def eager_connect_single_device(self, device):
        self.bound_device_id = device
        self._connect()

    def perform_nocolor_split(self, device):
        self._meet("new_group", b"")

    def _meet(self, what, data):
        """Every member gives every other its `data`, and the host waits."""
        label = f"{what} of group {self._name}"
        sends, receives = [(peer, label, data) for peer in self._ranks], [(peer, label) for peer in self._ranks]
        return self._network.exchange(label, sends, receives, self._timeout).result()

    def _connect(self):
        """A communicator is made at its first use, by all its ranks, whatever that use is."""
        if self._stream is None:
            place = f"{os.environ.get('NCCL_HOSTID')} {torch.sim.get_device_properties().uuid}"
            _require(len(set(self._meet("the first call", place.encode()))) == self.size(), "Duplicate GPU detected")
            self._stream = torch.sim.Stream()

    def _start(self, what, inputs, outputs, sends, receives, finish):
        """`sends` are (member, label, tensor) and `receives` are (member, label). `finish` gets what arrives."""
        for x in (*inputs, *outputs):
            _require(not x.is_cpu, "No backend type associated with device type cpu")
            _require(x.is_contiguous(), "Tensors must be contiguous")
        self._connect()
        self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream:
            torch.ops.simulated.declare(f"collective {what}", inputs, outputs)
            event = self._stream.record_event()
        sent = [(self._ranks[peer], f"{label} in group {self._name}", bytes(_raw(x))) for peer, label, x in sends]
        wanted = [(self._ranks[peer], f"{label} in group {self._name}") for peer, label in receives]
        for x in outputs:
            _fill(x, b"\xff" * x.nbytes)
        return Work(self._network.exchange(what, sent, wanted, self._timeout), finish, event, (inputs, outputs))

    def _among_all(self, what, pieces, output, combine):
        """Member i gets `pieces[i]`, and `combine` makes `output` of what arrives from all."""
        label = f"{what} of {pieces[0].numel()} x {pieces[0].dtype}"
        if any(x.nbytes % 16 or x.data_ptr() % 16 for x in pieces):
            torch.ops.simulated.declare(f"misaligned {what}", [], [])
        sends, receives = [(i, label, x) for i, x in enumerate(pieces)], [(i, label) for i in range(self.size())]
        return self._start(what, pieces, [output], sends, receives, lambda parts: _fill(output, combine(parts)))

    def allreduce(self, tensors, options=None):
        (x,), op = tensors, (options or dist.AllreduceOptions()).reduceOp
        return self._among_all("all_reduce", [x] * self.size(), x, partial(_reduced, dtype=x.dtype, op=op))

    def broadcast(self, tensors, options):
        (x,), root = tensors, options.rootRank
        return self._among_all(f"broadcast from {root}", [x] * self.size(), x, lambda parts: parts[root])

    def all_gather_single(self, output, x, options=None):
        _require(output.dtype == x.dtype and output.numel() == x.numel() * self.size(), "the output has the wrong size")
        return self._among_all("all_gather", [x] * self.size(), output, b"".join)

    def reduce_scatter_single(self, output, x, options):
        _require(x.is_contiguous(), "Tensors must be contiguous")
        pieces = list(x.view(self.size(), output.numel()))
        return self._among_all("reduce_scatter", pieces, output, partial(_reduced, dtype=x.dtype, op=options.reduceOp))

    def allgather(self, outputs, tensors, options=None):
        (rows,), (x,) = outputs, tensors
        label = f"all_gather of {x.numel()} x {x.dtype}"
        sends, receives = [(i, label, x) for i in range(self.size())], [(i, label) for i in range(self.size())]
        return self._start("all_gather", [x], rows, sends, receives, lambda parts: list(map(_fill, rows, parts)))

    def all_to_all_single(self, output, x, sizes_in, sizes_out, options=None):
        pieces, places = (
            t.split(list(s)) if s else t.chunk(self.size()) for t, s in ((x, sizes_out), (output, sizes_in))
        )
        sends = [(i, f"all_to_all of {piece.nbytes} bytes", piece) for i, piece in enumerate(pieces)]
        receives = [(i, f"all_to_all of {place.nbytes} bytes") for i, place in enumerate(places)]
        return self._start("all_to_all", [x], [output], sends, receives, lambda parts: _fill(output, b"".join(parts)))

    def all_gather_single_coalesced(self, outputs, inputs, options=None):
        return self.all_gather_single(*outputs, *inputs)

    def reduce_scatter_single_coalesced(self, outputs, inputs, options):
        return self.reduce_scatter_single(*outputs, *inputs, options)

    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=DEVICE)])
        work.wait()
        torch.accelerator.current_stream().synchronize()
        return work

    def send(self, tensors, peer, tag):
        return self._add_to_batch(True, peer, *tensors)

    def recv(self, tensors, peer, tag):
        return self._add_to_batch(False, peer, *tensors)

    def _add_to_batch(self, is_send, peer, x):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "batch_isend_irecv":
            frame = frame.f_back
        _require(frame, "a send or receive outside batch_isend_irecv can deadlock")
        self._batch.append((is_send, peer, f"a send of {x.numel()} x {x.dtype}", x))
        started = self._started
        if len(self._batch) == len(frame.f_locals["p2p_op_list"]):
            batch, self._batch, self._started = self._batch, [], []
            sends, receives = ([entry[1:] for entry in batch if entry[0] == kind] for kind in (True, False))
            inputs, outputs = ([x for _, _, x in entries] for entries in (sends, receives))
            wanted = [(peer, label) for peer, label, _ in receives]
            self._connect()
            for x in (*inputs, *outputs):  # unlike a collective's, these are not let go of when they are waited for
                x.record_stream(self._stream)
            started.append(
                self._start("send", inputs, outputs, sends, wanted, lambda parts: list(map(_fill, outputs, parts)))
            )
        return _Batched(started)
