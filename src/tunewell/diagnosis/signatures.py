"""Lists the known failures that a log can show, with their causes and fixes.

The patterns are in lower case, and suit both RE2 and Python.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    """A known failure: the line that shows it, its cause and its fix."""

    id: str
    pattern: str
    cause: str
    fix: str
    weak: bool = False  # A weak signature counts only if nothing else explains the failure.
    also: str = ""  # Some line of the log must match this pattern too.
    unless: str = ""  # A line that also matches this pattern doesn't count.
    # These failures follow from this one, and are not reported with it.
    hides: tuple[str, ...] = ()


# A line that matches this shows a finished job, so failures before it are ignored.
SUCCESS = r"^done: |train_runtime|training completed|training (has )?finished|job '[^']*' succeeded"
_WARNING = r"warn|\binfo\b"
_LOOPBACK = (
    "The node's name resolves to loopback, so the other nodes can't reach it.",
    "Set GLOO_SOCKET_IFNAME to an interface that `ip addr` lists.",
)
_PEER = ("roce-gid",)  # a worker that is gone looks like a broken link to the others

# Weak signatures come last, the more telling ones first.
SIGNATURES = (
    Signature(
        "memlock", r"ibv_(create_cq|reg_mr).*(cannot allocate memory|failed\s*$)",
        "InfiniBand could not lock memory. The limit on that is too low; RAM is not the problem.",
        "Run `ulimit -l unlimited` in the job and use `srun --propagate=NONE`. If the hard limit "
        "is low, an administrator must raise it.",
    ),
    Signature(
        "roce-gid",
        r"ibv_modify_qp failed|got completion.*(error |status=)12\b|ibv_wc_retry_exc_err",
        "Two network cards could not reach each other: at the start, a wrong RoCE GID or no route; "
        "later on, a dead peer or link.",
        "Compare `show_gids` with NCCL_IB_GID_INDEX and NCCL_IB_HCA, and try NCCL_CROSS_NIC=0.",
    ),
    Signature(
        "nccl-socket-interface", r"no socket interface found|is neither af_inet",
        "NCCL_SOCKET_IFNAME names no interface of this node.",
        "Unset it, or give one that `ip addr` lists.",
    ),
    Signature("gloo-loopback", r"connectfullmesh failed", *_LOOPBACK, also=r"remote=\[127\."),
    Signature(
        "port-in-use", r"eaddrinuse|server socket has failed.*address already in use",
        "The rendezvous port belongs to another job.", "Give each job a port of its own.",
    ),
    Signature(
        "duplicate-gpu", r"duplicate gpu detected",
        "Two workers share one GPU, or slices of one.",
        "Start one worker for each GPU, and choose it by the local rank.",
    ),
    Signature(
        "invalid-gpu-index", r"invalid device ordinal",
        "There are more workers than visible GPUs.", "Start as many as the job has GPUs.",
    ),
    Signature(
        "shm-too-small",
        r"error while creating shared memory segment|insufficient shared memory \(shm\)"
        r"|(/dev/shm|</torch_).*no space left on device",
        "/dev/shm is too small. Docker's has 64 MB.",
        "Pass --shm-size, or mount a memory-backed volume there.", hides=("disk-full",),
    ),
    Signature(
        "cuda-out-of-memory",
        r"cuda out of memory|cuda error: out of memory|cuda failure.*out of memory",
        "The GPU's memory is full.",
        "Lower the micro-batch or the length, use gradient checkpointing or LoRA, or shard the "
        "model.",
    ),
    Signature(
        "host-out-of-memory", r"oom[-_]kill event|srun: error:.*out of memory",
        "The job used more RAM than it was given.",
        "Ask for more (slurm.memory, --mem), or start fewer processes on a node.", hides=_PEER,
    ),
    Signature(
        "time-limit", r"due to time limit", "Slurm's time limit ran out.",
        "Resume the run. Raise the limit, or save earlier ahead of it (slurm.save_ahead).",
        hides=_PEER,
    ),
    Signature(
        "preempted", r"cancelled.*due to preemption",
        "Slurm gave the nodes to a job of higher priority.",
        "Resume the run, and submit it with --requeue.", hides=_PEER,
    ),
    Signature(
        "node-failure", r"due to node failure", "A node went down.",
        "Resume the run, with that node excluded.", hides=_PEER,
    ),
    Signature(
        "invalid-gres",
        r"invalid generic resource \(gres\) specification"
        r"|requested node configuration is not available",
        "No node offers what the job asks for.", 'Compare with `sinfo -o "%P %G %m"`.',
    ),
    Signature(
        "invalid-partition", r"invalid partition (name )?specified",
        "The cluster has no such partition.", "Choose one that `sinfo` lists.",
    ),
    Signature(
        "invalid-account",
        r"invalid account or account/partition combination|invalid qos specification",
        "The account or the QOS is not allowed there.", "`sacctmgr show assoc` lists yours.",
    ),
    Signature(
        "gated-model",
        r"gatedrepoerror|cannot access gated repo|trying to access a gated repo|is gated\. accept",
        "The model is gated: with 401 the token is missing or wrong, with 403 it has no access.",
        "Accept the model's terms on the Hub, and give the job HF_TOKEN.",
        hides=("hub-unreachable",),
    ),
    Signature(
        "hub-unreachable", r"we couldn't connect to|localentrynotfounderror",
        "The node can't reach the Hub, and its cache lacks the files.",
        "Download them beforehand into an HF_HOME that all nodes share, and set HF_HUB_OFFLINE=1.",
    ),
    Signature(
        "disk-full", r"no space left on device|disk quota exceeded",
        "The disk or the quota for the output, the cache or temporary files is full.",
        "Free some space, move the output or HF_HOME, or keep fewer checkpoints.",
        hides=("checkpoint-write-failed",),
    ),
    Signature(
        "checkpoint-write-failed",
        r"pytorchstreamwriter failed writing|inline_container\.cc.*unexpected pos"
        r"|safetensorerror: error while serializing",
        "A checkpoint could not be written: usually a full disk, else a fault of the storage.",
        "Check the quota, then resume from the last whole checkpoint.",
    ),
    Signature(
        "checkpoint-corrupt", r"error while deserializing header|no such file.*trainer_state\.json",
        "A checkpoint or a download was cut short.",
        "Use the checkpoint before it, or download the model again.",
    ),
    Signature(
        "no-kernel-image", r"no kernel image is available",
        "This build of torch has no code for the GPU.", "Install a build for its architecture.",
    ),
    Signature(
        "driver-too-old",
        r"nvidia driver on your system is too old|cuda driver version is insufficient",
        "torch's CUDA is newer than the driver.",
        "Install a build of torch for an older CUDA, or update the driver.",
    ),
    Signature(
        "conda-not-initialised",
        r"run 'conda init' before|not been properly configured to use 'conda",
        "A batch shell doesn't load conda's hook, so no environment was activated.",
        'Put eval "$(conda shell.bash hook)" before it.', hides=("missing-python-package",),
    ),
    Signature(
        "module-command-missing", r"module: command not found",
        "The shell has no `module` command, which a login shell would define.",
        "Start the script with #!/bin/bash -l, or source the site's modules file first.",
        hides=("missing-python-package",),
    ),
    Signature(
        "missing-python-package", r"no module named",
        "A package is not installed, or another Python ran than the environment's.",
        "Call the environment's Python by its full path, and install the package there.",
        unless=rf"{_WARNING}|skipping|falling back|ignor|optional|not available|could not",
    ),
    Signature(
        "tpu-busy", r"tpu is already in use|open\(/dev/vfio/.*device or resource busy",
        "Another process holds the TPU, perhaps the launcher or a notebook.",
        "End it, and let only the workers touch the TPU.",
    ),
    Signature(
        "ray-infeasible-resources",
        r"no available node types can fulfill resource request|infeasible resource requests",
        "No Ray node is large enough for one worker.",
        "Ask for less; `ray status` shows the nodes.",
    ),
    Signature(
        "ray-storage-not-shared", r"unable to set up cluster storage",
        "The storage path exists on one node only.", "Use a shared file system or a bucket.",
    ),
    Signature(
        "ray-out-of-memory", r"due to the node running low on memory|killed due to memory pressure",
        "Ray ended a worker because the node's RAM, not the GPU's, ran low.",
        "Run fewer workers on a node, or give it more RAM.",
    ),
    Signature(
        "label-out-of-range", r"assertion.*t < n_classes|target.*is out of bounds",
        "A label is not among the classes 0 to n-1.",
        "Number the labels from 0, and check the model's count of classes.",
    ),
    Signature(
        "token-out-of-range",
        r"srcindex < srcselectdimsize|vectorized gather kernel index out of bounds"
        r"|index out of range in self",
        "A token id or a position lies beyond its table.",
        "Check that the tokenizer is the model's, resize the embeddings, or cut the texts.",
    ),
    Signature(
        "reentrant-checkpointing", r"mark a variable ready only once|marked as ready twice",
        "Reentrant gradient checkpointing doesn't work with DDP and LoRA.",
        "Pass use_reentrant=False.",
    ),
    Signature(
        "fp16-trainable-weights", r"attempting to unscale fp16 gradients",
        "The weights that train are stored in fp16.", "Load them in fp32, or compute in bf16.",
    ),
    Signature(
        "cuda-home-missing", r"cuda_home does not exist", "DeepSpeed finds no CUDA toolkit.",
        "Load one, and point CUDA_HOME at it.",
        # That line is about an operator that no one has asked for.
        unless=r"treating the op as not compatible",
    ),
    Signature(
        "terminal-closed", r"received 1 death signal|sighup death signal|got signal: 1\b",
        "The terminal was closed. nohup doesn't shield torchrun from that.",
        "Start the job under tmux, setsid or a scheduler.",
    ),
    Signature(
        "kubernetes-oom-killed", r"oomkilled", "The container used more memory than its limit.",
        "Raise the limit.", hides=_PEER,
    ),
    Signature(
        "kubernetes-unschedulable", r"unschedulable|failedscheduling|insufficient nvidia\.com/gpu",
        "No node has room for the pod.", "Lower its requests, and check selectors and taints.",
        unless=r"unschedulable:\s+false",
    ),
    Signature(
        "device-side-assert", r"device-side assert triggered",
        "A GPU kernel met a bad value, usually a label or a token id out of range.",
        "Run the same batch on the CPU, which names it.", weak=True,
    ),
    Signature(
        "killed",
        r"signal 9 \(sigkill\) received|exitcode\s*: -9\b|^killed\s*$|\d killed( {2,}|\s*$)"
        r"|task \d+: killed|died without a word",
        "The process was killed from outside, most likely for lack of RAM.",
        "`sacct` or `dmesg` tells whether it was. If so, ask for more memory or shard the model.",
        weak=True,
    ),
    Signature(
        "collective-timeout",
        r"watchdog caught collective operation timeout|timed out waiting.*for recv operation",
        "The workers waited in vain for one that was late or had run out of batches. Suspect the "
        "rank that says nothing.",
        "Prepare the data beforehand, give all ranks equally many batches, or raise the timeout.",
        weak=True,
    ),
    Signature(
        "gloo-loopback", r"using the loopback address as fallback", *_LOOPBACK, weak=True,
        also=r"connection refused|timed out|timeout\w*error|connectfullmesh|actordiederror"
        r"|childfailederror",
    ),
    Signature(
        "rendezvous-timeout",
        r"waiting for clients|client socket has timed out|rendezvoustimeouterror",
        "A node never started, or can't reach the first one.",
        "Check the number of nodes, the first node's address and the firewall.", weak=True,
    ),
)  # fmt: skip
