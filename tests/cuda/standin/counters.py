"""The other side of `counters.h`: the file in which the stand-in counts, for the processes that watch it."""

import struct
import sys
from pathlib import Path

RECORD = struct.Struct("56sq")


class Counters:
    def __init__(self, path):
        self.path = Path(path)

    def read(self):
        """Every counter by its name. Empty until a process has counted something."""
        records = RECORD.iter_unpack(self.path.read_bytes() if self.path.exists() else b"")
        return {name.rstrip(b"\0").decode(): value for name, value in records}

    def __getitem__(self, name):
        return self.read()[name]

    def since(self, earlier):
        """How much each counter has gained since an earlier `read`."""
        return {name: value - earlier[name] for name, value in self.read().items()}

    def take_device_memory(self, nbytes):
        """As another program would, on every GPU. Blocks that are already allocated stay."""
        place = list(self.read()).index("taken_device_bytes")
        with self.path.open("r+b") as file:
            file.seek(place * RECORD.size)
            file.write(RECORD.pack(b"taken_device_bytes", nbytes))


if __name__ == "__main__":
    for name, value in Counters(sys.argv[1]).read().items():
        print(f"{name:24}{value:>16,}")
