import os

import pytest
from runpod.serverless.modules import rp_fitness

from prong.config.settings import Settings
from prong.worker import run as worker


@pytest.mark.parametrize("value", [None, ""])
def test_the_sdk_is_left_no_fitness_check_to_run(monkeypatch, value):
    """The checks are only listed here, since one of them would leave this machine."""

    def no_engine(config, meanwhile):
        raise InterruptedError

    names = ("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS", "RUNPOD_SKIP_GPU_CHECK")
    monkeypatch.setattr(os, "environ", {} if value is None else dict.fromkeys(names, value))
    monkeypatch.setattr(worker, "start_engine", no_engine)
    with pytest.raises(InterruptedError):
        worker.run_worker(Settings.read(), through_queue=False)
    rp_fitness._reset_registration_state()
    rp_fitness._ensure_gpu_check_registered()
    rp_fitness._ensure_system_checks_registered()
    assert rp_fitness._fitness_checks == []
    assert [os.environ[name] for name in names] == ["true", "true"]
