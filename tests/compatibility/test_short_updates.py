"""The release refuses short updates and only those. Its routers and clients do not mind them."""

import numpy as np
import pytest

import shardbag
from tests.compatibility import user
from tests.compatibility.release import COMMIT, is_in_history, unpacked_release
from tests.support.cluster import shard

pytestmark = pytest.mark.skipif(not is_in_history(), reason=f"the checkout has no commit {COMMIT}")


def test_only_a_released_reader_of_the_directory_refuses_a_short_update(tmp_path_factory):
    path, rows = tmp_path_factory.mktemp("models") / "ctr", np.ones((4, 2), np.float32)
    shardbag.publish(path, {"a": rows, "b": rows}, pooling="sum", short_updates=True)
    with unpacked_release(tmp_path_factory.mktemp("release")) as release:
        assert "every row checked" in release.call(user.run, "inspect", path, "--check")
        shardbag.publish_update(path, {"a": ([1], 7 * rows[:1])})
        with pytest.raises(AssertionError, match=r"requires 'short_updates'.* upgrade shardbag"):
            release.call(user.publish_update, path, {"a": ([2], rows[:1])})

        with shard(path, 0, 1) as held, release.start("router", f"--shard={held.address}") as front:
            front.wait_ready()
            for direct in False, True:
                answer = release.call(
                    user.lookup, front.address, direct, {"features": {"a": [[1]]}}
                )
                assert (answer["version"], answer["pooled"]["a"].tolist()) == (2, [[7, 7]])
        assert "Pinned version 1" in release.call(user.run, "activate", path, 1)
