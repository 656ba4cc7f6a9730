"""Instructions that pass values between the lanes of a warp."""

from tests.virtual_gpu.instructions.arithmetic import formula, with_nan
from tests.virtual_gpu.instructions.form import Form
from tests.virtual_gpu.instructions.values import c_type, decoded, encoded, lanewise, operand

VOTES = {"ballot": "votes", "any": "votes != 0", "all": "votes == lanes"}


def shuffle(form: Form) -> str:
    mode = f"SHUFFLE_{form.modifiers[1].upper()}"
    return lanewise(f"OPERAND(1)[shuffle_source({mode}, lane, {operand(2)}, {operand(3)})]")


def vote(form: Form) -> str:
    return f"""
        u32 votes = 0;
        EACH_ACTIVE_LANE votes |= ({operand(1)} & 1) << lane;
        {lanewise(VOTES[form.modifiers[1]])}"""


def reduce(form: Form) -> str:
    """redux: each lane reduces the lanes in its own mask, which is mostly its neighbour's."""
    form.refuse("abs")
    kind = form.types[-1]
    lowest_member = decoded(kind, "OPERAND(1)[__builtin_ctz(members)]")
    return f"""
        u64 results[LANES];
        EACH_LANE {{
          u32 members = {operand(2)};
          if (lane > 0 && members == (u32)OPERAND(2)[lane - 1]) {{
            results[lane] = results[lane - 1];
            continue;
          }}
          {c_type(kind)} a = {lowest_member};
          while (members &= members - 1) {{
            {c_type(kind)} b = {lowest_member};
            a = {with_nan(form, formula(form.modifiers[1], kind))};
          }}
          results[lane] = {encoded(kind, "a")};
        }}
        set_result(warp, operands, lanes, results);"""
