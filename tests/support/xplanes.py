"""XPlane files built by hand, in the forms that JAX and TensorFlow write. Times are in microseconds."""

from stepstats.protos import HloProto, XSpace

BEGAN = 1_700_000_000 * 10**9
US = 1000


class Profile:
    def __init__(self, began=BEGAN):
        self.space, self._planes, self._ids = XSpace(), {}, {}
        if began:
            self.facts("Task Environment", profile_start_time=began)

    def plane(self, name):
        if name not in self._planes:
            self._planes[name] = self.space.planes.add(name=name.encode())
        return self._planes[name]

    def facts(self, plane, **stats):
        self._add_stats(plane, self.plane(plane), stats)

    def event(self, plane, line, title, start, length, short_name="", shared=None, **stats):
        """`shared` are the stats of the event's metadata. An underscore in `level_0` stands for a space."""
        lines = self.plane(plane).lines
        found = next((each for each in lines if each.name == line.encode()), None)
        found = found or lines.add(id=len(lines) + 7, name=line.encode(), timestamp_ns=5 * US)
        kind = self._kind(plane, title, short_name, shared or {})
        event = found.events.add(metadata_id=kind, offset_ps=(start - 5) * 10**6, duration_ps=length * 10**6)
        self._add_stats(plane, event, stats)
        return event

    def host(self, title, start, length, line="python", **stats):
        return self.event("/host:CPU", line, title, start, length, **stats)

    def program(self, name, instructions):
        """`instructions` maps each one's name to its op_name, or to those inside it if it is a bare fusion."""
        frames = {
            "file_names": [b"train.py"],
            "function_names": [b"main", b"loss"],
            "file_locations": [{"file_name_id": 1, "function_name_id": n, "line": 10 * n} for n in (1, 2)],
            "stack_frames": [{"file_location_id": 1}, {"file_location_id": 2, "parent_frame_id": 1}],
        }
        module = HloProto(hlo_module={"stack_frame_index": frames})
        entry = module.hlo_module.computations.add(id=1)
        for number, (instruction, op_name) in enumerate(instructions.items(), 2):
            added = entry.instructions.add(name=instruction.encode(), opcode=b"fusion")
            if isinstance(op_name, str):
                added.metadata.op_name, added.metadata.stack_frame_id = op_name.encode(), 2
            else:
                inside = [{"name": b"inner", "metadata": {"op_name": each.encode()}} for each in op_name]
                module.hlo_module.computations.add(id=number, instructions=inside)
                added.called_computation_ids.append(number)
        self._kind("/host:metadata", name, "", {"Hlo Proto": module.SerializeToString()})

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.space.SerializeToString())
        return path

    def _kind(self, plane, title, short_name, stats):
        kinds = self.plane(plane).event_metadata
        if (plane, "event", title) not in self._ids:
            number = self._ids[plane, "event", title] = len(kinds) + 1
            kinds[number].name, kinds[number].display_name = title.encode(), short_name.encode()
            self._add_stats(plane, kinds[number], stats)
        return self._ids[plane, "event", title]

    def _stat_id(self, plane, name):
        """They differ from plane to plane, as in real files."""
        names = self.plane(plane).stat_metadata
        if (plane, "stat", name) not in self._ids:
            number = self._ids[plane, "stat", name] = len(names) + len(plane) * 9
            names[number].name = name.encode()
        return self._ids[plane, "stat", name]

    def _add_stats(self, plane, holder, stats):
        for name, value in stats.items():
            stat = holder.stats.add(metadata_id=self._stat_id(plane, name.replace("level_", "level ")))
            if isinstance(value, int):
                setattr(stat, "int64_value" if value < 1 << 63 else "uint64_value", value)
            elif isinstance(value, bytes):
                stat.bytes_value = value
            elif name.endswith("_details") or name == "tf_op":
                stat.str_value = value.encode()
            else:
                stat.ref_value = self._stat_id(plane, value)


INSTRUCTIONS = {
    "gemm_fusion.1": "jit(step)/jvp(Net)/dense/dot_general",
    "custom-call.2": "jit(step)/transpose(jvp(Net))/dense/dot_general",
    "loop_fusion": ["jit(step)/mul", "jit(step)/sub"],
}
KERNELS = [
    ("gemm_fusion_1", "gemm_fusion.1", 200),
    ("cublas_a", "custom-call.2", 300),
    ("cublas_b", "custom-call.2", 100),
    ("loop_fusion", "loop_fusion", 400),
]


def jax_on_gpu(numbers=(4, 5, 6), as_graph=False):
    """The host takes 100 us over a step, and runs ahead of the GPU, which takes 1,000."""
    profile = Profile()
    profile.program("jit_step(9)", INSTRUCTIONS)
    profile.program("jit_step(3)", dict.fromkeys(INSTRUCTIONS, "jit(step)/other_program/add"))
    on_gpu, correlation = 150, 0
    for index, number in enumerate(numbers):
        start = 100 + 100 * index
        profile.host("train", start, 99, step_num=number, _r=1)
        profile.host("$train.py:3 main", start + 1, 90)
        profile.host("load", start + 2, 10)
        profile.host("decode", start + 3, 4)
        profile.host("PjitFunction(step)", start + 20, 60)
        profile.host("Build buffer allocations", start + 21, 1)
        memory = {"allocator_name": "GPU_0_bfc", "allocation_bytes": 256, "addr": 64}
        profile.host("MemoryAllocation", start + 21, 0, bytes_allocated=1256 + index, **memory)
        profile.host("MemoryDeallocation", start + 70, 0, bytes_allocated=1000, **memory)
        for place, (kernel, instruction, length) in enumerate(KERNELS):
            stats = {"hlo_op": instruction, "hlo_module": "jit_step", "program_id": 9, "tf_op": "XlaModule:"}
            if as_graph and kernel.startswith("cublas"):
                continue
            if as_graph:
                stats["hlo_op"] = "command_buffer"
            if not as_graph or not place:
                correlation += 1
                call = "cuGraphLaunch" if as_graph else "cuLaunchKernel"
                profile.host(call, start + 25 + 5 * place, 3, correlation_id=correlation, **stats)
            stats |= {"correlation_id": correlation, "kernel_details": "regs:8 grid:160,2,1 block:128,1,1"}
            profile.event("/device:GPU:1", "Stream #7(Compute)", kernel, on_gpu, length, **stats)
            profile.event("/device:GPU:1", "XLA Ops", instruction, on_gpu, length)
            on_gpu += length
    profile.host("$api.py:1 block_until_ready", 100 + 100 * len(numbers), on_gpu - 100 - 100 * len(numbers))
    return profile


def jax_on_cpu():
    """Python asks for three steps in 30 us. A run from before the profile comes first, and each takes 1,000 us."""
    profile = Profile()
    profile.program("jit_step(9)", INSTRUCTIONS)
    for index in range(3):
        profile.host("train", 100 + 10 * index, 9, step_num=index, _r=1)
        for _ in range(2):
            profile.host("PjitFunction(step)", 101 + 10 * index, 5)
    for run in range(4):
        for instruction, offset, length in (("gemm_fusion.1", 0, 400), ("custom-call.2", 400, 600)):
            stats = {"hlo_op": instruction, "hlo_module": "jit_step", "program_id": 9, "run_id": -50 + run}
            profile.host(instruction, 200 + 1000 * run + offset, length, f"tf_XLAEigen/{run % 2}", **stats)
            profile.host(f"end: {instruction}", 200 + 1000 * run + offset + length, 0, f"tf_XLAEigen/{run % 2}")
    return profile


def jax_on_tpu():
    """Two steps on two TPUs. A program reaches its TPU through another thread, after its step's Python has ended."""
    profile = Profile()
    ops = [
        ("while.1", "while", "", 0, 700, 0),
        ("fusion.2", "convolution fusion", "jit(step)/jvp(Net)/dot_general:", 0, 300, 5000),
        ("fusion.2", "convolution fusion", "jit(step)/jvp(Net)/dot_general:", 300, 300, 5000),
        ("copy-done", "copy-done", "", 700, 100, 0),
        ("all-reduce", "all-reduce", "jit(step)/transpose(jvp(Net))/psum:", 800, 200, 10),
    ]
    for step in range(2):
        profile.host("train", 100 + 10 * step, 9, step_num=step, _r=1)
        for tpu in range(2):
            plane, start, link = f"/device:TPU:{tpu}", 200 + 1000 * step, 2 * step + tpu + 1
            profile.host("tpu::System::Execute", 102 + 10 * step + tpu, 1, _pt=7, _p=link)
            profile.host("IssueEvent", 150 + 10 * link, 8, "worker/3", _ct=7, _c=link)
            profile.host("DoEnqueueProgram", 151 + 10 * link, 2, "worker/3", _pt=12, _p=(1 << 63) + link)
            profile.event(plane, "XLA Modules", "jit_step(9)", start, 1000, _ct=12, _c=link - (1 << 63))
            profile.event(plane, "Async XLA Ops", "%copy-start = copy-start()", start, 800)
            for name, category, label, offset, length, flops in ops:
                shared = {"hlo_category": category, "tf_op": label, "flops": flops, "source": "net.py:7"}
                profile.event(plane, "XLA Ops", f"%{name} = f32[] op()", start + offset, length, name, shared)
    profile.facts("/device:TPU:0", device_type_string="TPU v5 Lite")
    return profile


def tensorflow_on_gpu():
    """As in 2020: no start time, no step annotation, and steps as groups."""
    profile = Profile(began=None)
    ops = "net/dense/MatMul:MatMul", "gradient_tape/net/dense/MatMul:MatMul", "Adam/update:ResourceApplyAdam"
    gpu, details = "/device:GPU:0", {"kernel_details": "regs:8 grid:1,1,1 block:32,1,1"}
    copy = "kind_src:pageable kind_dst:device size:4096 dest:0 async:1"
    profile.event(gpu, "Stream #2(MemcpyH2D)", "MemcpyH2D", 5, 10, correlation_id=99, memcpy_details=copy)
    for group in range(2):
        start = 100 + 1000 * group
        profile.host("IteratorGetNext:IteratorGetNext", start, 50, "tf_Compute/1", group_id=group)
        for place, op in enumerate(ops):
            at, stats = start + 100 + 100 * place, {"correlation_id": 3 * group + place + 1, "group_id": group}
            profile.host(op, at, 20, "tf_Compute/1", group_id=group)
            profile.host("sgemm", at + 5, 5, "tf_Compute/1", **stats, **details)
            stats |= {"annotation": f"{op}#shape=(float[2])#", "level_0": op}
            profile.event(gpu, "Stream #1(Compute)", "sgemm", at + 30, 60, **stats, **details)
            profile.event(gpu, "TensorFlow Ops", op, at + 30, 60, group_id=group)
        profile.event(gpu, "Steps", str(group + 7), start + 130, 260, group_id=group)
    return profile
