"""An operator's processors, sound and unsound."""

import torch


class Faulty:
    """Goes wrong once the ids are `at` long."""

    def __init__(self, fault, at=0):
        if fault == "constructor":
            raise ValueError("SECRET")
        self.fault, self.at = fault, at

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] < self.at:
            return scores
        if self.fault == "call":
            raise KeyError("SECRET")
        if self.fault == "index":
            scores[:, [99_999]] = -torch.inf
        return {
            "nan": scores * torch.nan,
            "one nan": scores.index_fill(1, torch.tensor([7], device=scores.device), torch.nan),
            "shape": scores[:, :1],
            "none": None,
            "index": scores,
            "nothing left": scores - torch.inf,
        }[self.fault]


class Once:
    """Can be built for the check of its kwargs, and never again."""

    built = False

    def __init__(self):
        if Once.built:
            raise MemoryError
        Once.built = True


class Script:
    """Keeps its state in its kwargs."""

    def __init__(self, ids, device):
        self.ids, self.device = ids, torch.device(device)

    def __call__(self, input_ids, scores):
        assert scores.device == input_ids.device == self.device
        scores[0, self.ids.pop(0)] = torch.inf
        return scores


class Learned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, scores):
        return scores * self.gain
