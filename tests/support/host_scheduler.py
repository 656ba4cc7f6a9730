"""A capacity's scheduler with no model, whose every draw is token 2."""

from prong.engine.engine import manage_cache
from prong.engine.scheduling.scheduler import Scheduler
from prong.engine.scheduling.sequence_group import Call, Prompt, Sequence, SequenceGroup


class HostScheduler(Scheduler):
    def __init__(self, capacity):
        super().__init__(manage_cache(capacity, True), capacity.prefill_tokens, 0)

    def submit(self, prompt, max_tokens, size=1, beams=False):
        sequences, call = [Sequence(index) for index in range(size)], Call(size, len(prompt))
        self.add(group := SequenceGroup(call, Prompt(prompt), max_tokens, sequences, beams))
        return group

    def step(self):
        step = self.plan()
        for group, ready in step.ready.items():
            for sequence in ready:
                sequence.output_ids.append(2)
                if sequence.drawn == group.max_tokens:
                    self.finish(group, sequence)
            if not (group.running or group.waiting):
                self.remove(group)
        return step

    def drain(self):
        """Returns the most jobs that drew in one step."""
        most = idle = 0
        while self.groups:
            step = self.step()
            most, idle = max(most, len(step.ready)), 0 if step.forward.token_ids else idle + 1
            assert idle < 3, "stuck"
        return most
