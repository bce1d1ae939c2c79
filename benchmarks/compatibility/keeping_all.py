"""The tfspeed command, keeping every legal rewrite however small the job, so that a check exercises them."""

from tfspeed.cli import main
from tfspeed.experiment import policy
from tfspeed.experiment.statistics import Comparison

if __name__ == "__main__":
    twice_as_fast = Comparison((2e3,) * 3, (1e3,) * 3)
    with policy.using(policy.Policy(compare=lambda *_: twice_as_fast, weighs_cost=False)):
        main()
