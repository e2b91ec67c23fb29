"""The first process of a sandbox: runs one script under its limits, and reports how it ended.

It reads a marshalled job, and writes fields that each follow their length: exit code, limit,
stdout, stderr, skipped names, then each file's name and content. Every script waits for it to
start, so it imports next to nothing, and it forks instead of starting another Python.
"""

# ruff: noqa: PTH102, PTH112, PTH114, PTH123, PTH208

import marshal
import os
import resource
import select
import site
import sys
import time

SCRIPT = "/tmp/script.py"
POLL_SECONDS = 0.05
MAX_INODES = 10_000
MAX_OPEN_FILES = 128
MAX_OUTPUT_FILES = 20
NOBODY = 65534
SIGKILL = 9


def main() -> None:
    if os.getpid() != 1:  # Anywhere else, kill(-1) would reach other programs.
        sys.exit("the sandbox init must be the first process of a sandbox")
    job = marshal.load(sys.stdin.buffer)
    os.environ.clear()
    os.umask(0)
    os.chdir("/tmp")
    os.mkdir("input")
    os.mkdir("output")
    for path, content in job.pop("files").items():
        with open(path, "wb") as file:
            file.write(content)
    content = None
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        for target, source in enumerate([os.open(".stdin", os.O_RDONLY), out_end, err_end]):
            os.dup2(source, target)
        os.closerange(3, MAX_OPEN_FILES)
        confine(job)
        return run_script()
    printed = {out: bytearray(), err: bytearray()}
    os.close(out_end)
    os.close(err_end)
    status, limit = watch(child, printed, job)
    skipped, files = collect(job["disk_bytes"])
    code = str(os.waitstatus_to_exitcode(status)).encode()
    for field in (code, limit, *map(bytes, printed.values()), b"/".join(skipped), *files):
        sys.stdout.buffer.write(len(field).to_bytes(4, "big"))
        sys.stdout.buffer.write(field)
    sys.stdout.buffer.flush()
    os._exit(0)


def confine(job: dict[str, int]) -> None:
    os.setsid()
    os.nice(10)
    if os.getuid() == 0:  # The limit on processes does not bind root, and counts by user.
        os.setgroups([])
        os.setgid(NOBODY)
        try:
            os.setuid(job["user"])
        except OSError:  # Inside a container, there may be no such id.
            os.setuid(NOBODY)
    limits = {
        resource.RLIMIT_AS: job["memory_bytes"],
        resource.RLIMIT_FSIZE: job["disk_bytes"],
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    if job["processes"]:
        limits[resource.RLIMIT_NPROC] = job["processes"]
    for kind, value in limits.items():
        resource.setrlimit(kind, (value, value))


def run_script() -> None:
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    # By line, so that a script that is stopped has lost nothing that it printed.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.argv = [SCRIPT]
    site.setquit()
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = SCRIPT
    try:
        with open(SCRIPT, "rb") as file:
            code = compile(file.read(), SCRIPT, "exec")
        exec(code, vars(module))
    except Exception as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def watch(child: int, printed: dict[int, bytearray], job: dict[str, int]) -> tuple[int, bytes]:
    """Waits for the script or a limit, and leaves no process running."""
    start = looked = time.monotonic()
    pipes, room, limit, status = list(printed), job["output_bytes"], b"", None
    while pipes or status is None:
        for ready in select.select([0, *pipes], [], [], POLL_SECONDS if pipes else 0.001)[0]:
            if ready == 0:  # The host has hung up or died.
                os._exit(1)
            if not (data := os.read(ready, 65536)):
                pipes.remove(ready)
            printed[ready] += data[:room]
            limit = limit or (b"OUTPUT" if len(data) > room else b"")
            room = max(0, room - len(data))
        if status is None and (ended := os.waitpid(-1, os.WNOHANG))[0] == child:
            status = ended[1]
        if status is None and not limit and (now := time.monotonic()) - looked >= POLL_SECONDS:
            looked, limit = now, b"TIME" if now - start > job["seconds"] else excess(job)
        if limit or status is not None:
            try:  # noqa: SIM105
                os.kill(-1, SIGKILL)
            except ProcessLookupError:
                pass
    return status, limit


def excess(job: dict[str, int]) -> bytes:
    """The kernel limits each process and the disk's bytes; these are the sums that it does not."""
    disk = os.statvfs("/tmp")
    if disk.f_files - disk.f_ffree > MAX_INODES:
        return b"FILES"
    held = sum(
        resident_bytes(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"
    )
    return b"MEMORY" if held > job["memory_bytes"] else b""


def resident_bytes(pid: str) -> int:
    try:
        for thread in os.listdir(
            f"/proc/{pid}/task"
        ):  # The first may have left the others running.
            with open(f"/proc/{pid}/task/{thread}/statm", "rb") as file:
                _, resident, shared = map(int, file.read().split()[:3])
            if resident:
                return (resident - shared) * resource.getpagesize()
    except (OSError, ValueError):
        pass
    return 0


def collect(room: int) -> tuple[list[bytes], list[bytes]]:
    if os.path.islink("output") or not os.access("output", os.R_OK) or not os.path.isdir("output"):
        return [b"output"], []
    skipped: list[bytes] = []
    files: list[bytes] = []
    for entry in sorted(os.scandir(b"output"), key=lambda entry: entry.name):
        # Sizes are summed, since holes and hard links take up no disk.
        if (
            len(files) < 2 * MAX_OUTPUT_FILES
            and entry.is_file(follow_symlinks=False)
            and os.access(entry.path, os.R_OK)
            and entry.stat().st_size <= room
        ):
            with open(entry.path, "rb") as file:
                files += [entry.name, file.read(room)]
            room -= len(files[-1])
        else:
            skipped.append(entry.name)
    return skipped[:MAX_OUTPUT_FILES], files


if __name__ == "__main__":
    main()
