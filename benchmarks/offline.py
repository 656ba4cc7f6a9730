"""Packs what Prong lacks on a GPU machine with no network, and optionally vLLM.

That machine is x86-64 Linux with Python 3.12, torch 2.11, transformers and pillow.
This script needs only pip, tar and xz; for vLLM, also strip. It imports nothing that it packs,
since it also does the unpacking there.
"""

import argparse
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
SITE_PACK, VLLM_PACK = (ROOT / "wheels" / f"{name}.tar.xz" for name in ("site", "vllm"))

_LOCK = ROOT / "builder" / "requirements.txt"
_PYTHON = "3.12"
# By the module that each provides. pytest imports every test file, even to choose a few tests.
PACKED = {
    "aiohttp": "aiohttp",
    "hypothesis": "hypothesis",
    "jsonschema": "jsonschema",
    "jsonschema_rs": "jsonschema-rs",
    "jsonschema_specifications": "jsonschema-specifications",
    "llguidance": "llguidance",
    "openai": "openai",
    "orjson": "orjson",
    "prometheus_client": "prometheus-client",
    "psutil": "psutil",
    "pydantic": "pydantic",
    "pytest": "pytest",
    "referencing": "referencing",
    "xdist": "pytest-xdist",
    "yaml": "pyyaml",
}
# pip matches a platform exactly, so each one is named.
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(5, 35)))

# The last release for torch 2.11 and Triton 3.6. The archive keeps FlashAttention 3,
# torch.compile and CUDA graphs, so it runs dense models as stock vLLM does, but on Hopper only.
_VLLM = """
vllm==0.26.0 annotated-types apache-tvm-ffi==0.1.10 astor blake3 cachetools cbor2
compressed-tensors==0.17.0 depyf==0.20.0 dill distro fastapi==0.136.3 ijson jiter jsonschema
jsonschema-specifications lark==1.2.2 llguidance==1.7.6 loguru mistral_common==1.13.1 msgspec
openai<2.40 openai-harmony partial-json-parser pybase64 pycountry pydantic==2.13.4
pydantic-core==2.46.4 pydantic-extra-types python-json-logger pyzmq referencing rpds-py
setproctitle sniffio starlette typing-inspection uvicorn watchfiles xgrammar==0.2.1
"""
_VLLM_UNUSED = """
bin mistral_common/data pycountry/locales xgrammar/lib vllm/vllm-rs vllm/third_party/deep_gemm
vllm/third_party/fmha_sm100 vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so
"""
_FATBIN_MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_CUBIN, _HOPPER = 2, 90


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    parser.add_argument("packages", nargs="*", help="more to pack, such as runpod")
    parser.add_argument("--vllm", action="store_true", help="also pack vLLM 0.26.0 (3 minutes)")
    parser.add_argument("--out", type=Path, default=SITE_PACK.parent, help="default: wheels")
    arguments = parser.parse_args()
    packages = [f"--constraint={_LOCK}", *PACKED.values(), *arguments.packages]
    _pack(arguments.out / SITE_PACK.name, packages)
    if arguments.vllm:
        _pack(arguments.out / VLLM_PACK.name, ["--no-deps", *_VLLM.split()], _trim_vllm)


def is_usable(archive: Path) -> bool:
    return archive.exists() and sys.version.startswith(f"{_PYTHON}.")


def use_site_pack(folder: Path) -> None:
    """If a package of the pack is missing here, puts the pack first on the path of this process
    and its children."""
    if is_usable(SITE_PACK) and not all(map(find_spec, PACKED)):
        unpack(SITE_PACK, folder)
        sys.path.insert(0, str(folder))
        folders = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def unpack(archive: Path, folder: Path) -> None:
    """With its bytecode, as an installed package has. Does nothing the second time."""
    stamp, size = folder / "unpacked", str(archive.stat().st_size)
    if stamp.exists() and stamp.read_text() == size:
        return
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", folder])
    stamp.write_text(size)


def _pack(archive: Path, packages: list[str], trim: Callable[[Path], None] | None = None) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        target = [f"--target={site}", "--only-binary=:all:", f"--python-version={_PYTHON}"]
        # pip would hold the pins to the Python that runs it, and then backtrack without end.
        target += ["--ignore-requires-python"] if sys.version_info < (3, 12) else []
        platforms = [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
        subprocess.run([*pip, "--no-warn-conflicts", *target, *platforms, *packages], check=True)
        if trim:
            trim(Path(site))
        subprocess.run(["tar", "-I", "xz -6 -T0", "-cf", archive, "-C", site, "."], check=True)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")


def _trim_vllm(site: Path) -> None:
    for path in (site / name for name in _VLLM_UNUSED.split()):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for library in site.glob("vllm/_*C_stable_libtorch.abi3.so"):
        _blank_other_gpus(library)
    subprocess.run(["strip", site / "xgrammar/libxgrammar_bindings.so"], check=True)


def _blank_other_gpus(library: Path) -> None:
    """Zeroes every embedded image but the sm_90 machine code, so that it compresses away."""
    data, position = bytearray(library.read_bytes()), 0
    while (position := data.find(_FATBIN_MAGIC, position)) >= 0:
        end = position + 16 + struct.unpack_from("<Q", data, position + 8)[0]
        position += 16
        while position < end:
            kind, _, header, size = struct.unpack_from("<HHIQ", data, position)
            (arch,) = struct.unpack_from("<I", data, position + 28)
            position += header + size
            if (kind, arch) != (_CUBIN, _HOPPER):
                data[position - size : position] = bytes(size)
    library.write_bytes(data)


if __name__ == "__main__":
    main()
