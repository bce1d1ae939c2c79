"""The parts of the job's clock that know one library, or one way of training."""
