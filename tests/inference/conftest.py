import keras
import pytest

from tfspeed.inference.litert.runtime import Runner


@pytest.fixture(autouse=True, scope="module")
def a_file_takes_as_long_as_it_is_large():
    made = Runner.__init__

    def remembering(self, content, *arguments, **options):
        made(self, content, *arguments, **options)
        self.time_one_call = lambda: len(content) * 1e-6

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "__init__", remembering)
        yield


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
