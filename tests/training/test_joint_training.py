from dataclasses import replace

import pytest

from nuclens import UsageError
from nuclens.training.datasets import TrainingDataset, prepare_field


def test_resumed_training_equals_uninterrupted_training(torch, tissue, tmp_path, monkeypatch):
    from nuclens.training import replay_buffer
    from nuclens.training.builtin_networks import TASKS
    from nuclens.training.joint_training import TrainingSchedule, train_jointly

    monkeypatch.setattr(replay_buffer, "_CAPACITIES", {"cpu": 3, "cuda": 3})
    datasets = [TrainingDataset([prepare_field(tissue.image, tissue.labels)], 1)]
    call_count = 0

    def compute_loss_with_interrupt(network_output, batch):
        nonlocal call_count
        call_count += 1
        if call_count == 4:
            raise KeyboardInterrupt
        return TASKS["outlines"].compute_loss(network_output, batch)

    tasks = {"outlines": replace(TASKS["outlines"], compute_loss=compute_loss_with_interrupt)}
    schedule = TrainingSchedule(
        step_count=5, batch_size=2, chunks_per_step=0.5, peak_learning_rate_factor=1, seed=0
    )
    with pytest.raises(KeyboardInterrupt):
        train_jointly(tasks, datasets, schedule, tmp_path / "a.pt", checkpoint_interval=2)
    resumed_networks = train_jointly(tasks, datasets, schedule, tmp_path / "a.pt", checkpoint_interval=2)
    assert call_count == 4 + 3
    uninterrupted_networks = train_jointly(tasks, datasets, schedule, tmp_path / "b.pt")
    torch.testing.assert_close(
        resumed_networks["outlines"].state_dict(), uninterrupted_networks["outlines"].state_dict()
    )
    with pytest.raises(UsageError, match="another directory"):
        train_jointly(tasks, datasets, replace(schedule, step_count=6), tmp_path / "a.pt")
