import keras
import pytest
from ai_edge_litert.interpreter import Interpreter

from tfspeed.experiment import policy
from tfspeed.inference.litert import runtime


@pytest.fixture(autouse=True, scope="module")
def a_file_takes_as_long_as_it_is_large():
    now = [0.0]

    class Clocked(Interpreter):
        def __init__(self, model_content, **options):
            super().__init__(model_content=model_content, **options)
            self.seconds = len(model_content) / 2**20

        def invoke(self):
            super().invoke()
            now[0] += self.seconds

    with pytest.MonkeyPatch.context() as patch, policy.using(policy.Policy(clock=lambda: now[0])):
        patch.setattr(runtime, "Interpreter", Clocked)
        yield


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
