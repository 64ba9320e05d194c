import io
import random

import pytest

from migration_assets.sources.maxcompute.download import Unframed
from migration_assets_tests.sources.maxcompute.stand_in.wire import CHUNK, frames


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_a_payload_reads_back_and_damage_gives_no_wrong_byte(size):
    chance = random.Random(size)
    payload = chance.randbytes(size)
    framed = frames(payload)
    assert Unframed(b"head", io.BytesIO(framed)).read() == b"head" + payload
    for _ in range(20):
        flipped = bytearray(framed)
        flipped[chance.randrange(4, len(framed))] ^= 1 << chance.randrange(8)
        with pytest.raises(OSError, match="wrong checksum"):
            Unframed(b"", io.BytesIO(flipped)).read(size + 1)
