"""Lists the known layouts of rows: the names that data sets give to each part of an example.

Names are matched in any letter case, with spaces and hyphens as underscores. Within a group, the earlier name wins.
"""

from typing import NamedTuple


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Fields of a row.
CONVERSATION = _names("messages conversations conversation contents chat dialog dialogue turns texts")
SYSTEM = _names("system system_prompt system_message system_instruction systeminstruction")
HISTORY = _names("history chat_history")
PROMPT = _names(
    "prompt instruction question query problem inputs user human message_1 user_message user_prompt user_input "
    "question_text sql_prompt request q"
)
CONTEXT = _names(
    "input context contexts passage passages schema sql_context article document dialogue paragraph support ctx"
)
CHOICES = _names("choices options endings")
CHOICE_COLUMNS = (_names("a b c d e"), _names("option_a option_b option_c option_d option_e"))
REASONING = _names("reasoning_content reasoning thinking thought chain_of_thought complex_cot cot")
REASONING_SETTINGS = _names("on off true false none low medium high")  # Such a value is a switch, and no reasoning.
ANSWER = _names(
    "output completion response solution answer answers target targets outputs generation generated_solution "
    "assistant reply message_2 summary highlights sql long_answer a"
)
CHOICE_ANSWER = _names("answerkey answer_key answer_idx answer_index correct_answer correct label")
ALTERNATIVE_ANSWERS = _names("answer answers label labels references")  # A list in these holds equally right answers.
# The right answer, in RL.
REFERENCE_ANSWER = _names(
    "answer ground_truth final_answer expected_answer solution answers target label output response"
)
TOOLS = _names("tools functions")
DOCUMENTS = _names("documents")
TEMPLATE_OPTIONS = _names("chat_template_kwargs")
SEGMENTS = _names("segments")
TEXT = _names("text")
DESIRABLE = _names("label kto_tag")  # KTO's mark: false means that the answer is a bad one.

# Fields that describe a row. Their text is never a reason to refuse it.
METADATA = _names(
    "id uid uuid idx index key url link source data_source dataset split subset category subcategory subject topic "
    "domain type task task_type level difficulty ability title author license language lang date timestamp created_at "
    "model generator tags meta metadata extra_info file filename path origin original_question activity_label "
    "chosen_model rejected_model"
)


class Comparison(NamedTuple):
    """Names the fields of two answers. If there is a `verdict` field, its value says which one is preferred."""

    first: str
    second: str
    verdict: str = ""
    first_wins: tuple[str, ...] = ()
    second_wins: tuple[str, ...] = ()


COMPARISONS = (
    Comparison("chosen", "rejected"),
    Comparison("chosen_response", "rejected_response"),
    Comparison("response_chosen", "response_rejected"),
    Comparison("chosen_messages", "rejected_messages"),
    Comparison("preferred_output", "non_preferred_output"),
    Comparison("response_j", "response_k"),
    Comparison("response_0", "response_1", "better_response_id", ("0",), ("1",)),
    Comparison("response1", "response2", "overall_preference", ("-3", "-2", "-1"), ("1", "2", "3")),
    Comparison("response_a", "response_b", "winner", ("model_a", "a"), ("model_b", "b")),
    Comparison("conversation_a", "conversation_b", "winner", ("model_a", "a"), ("model_b", "b")),
)

# Keys of a message. An exchange holds a question and its answer.
EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("input", "output"), ("prompt", "response"))
SPEAKER_KEYS = _names("role from speaker")
CONTENT_KEYS = _names("content value text parts")
MESSAGE_REASONING_KEYS = (*REASONING, "tool_plan")
CALL_KEYS = _names("tool_calls function_call function_calls")
TRAIN_MARKS = _names("weight train training trainable learn loss loss_mask loss_scale loss_weight step_loss_mask")
SKIP_MARKS = _names("masked mask")
SPAN_MARKS = _names("train_detail training_detail")
ROLES = {
    **dict.fromkeys(_names("system"), "system"),
    **dict.fromkeys(_names("developer"), "developer"),
    **dict.fromkeys(_names("user human prompter"), "user"),
    **dict.fromkeys(_names("assistant gpt chatgpt model bot chatbot ai function_call tool_call"), "assistant"),
    **dict.fromkeys(_names("tool observation function function_response tool_response ipython environment"), "tool"),
}
CALLING_ROLES = _names("function_call tool_call")  # The content of such a message is a call.

# Types of a content part.
TEXT_PARTS = _names("text input_text output_text summary_text reasoning_text refusal")
REASONING_PARTS = _names("thinking reasoning")
CALL_PARTS = _names("tool_use tool_call function_call functioncall")
RESULT_PARTS = _names("tool_result function_call_output function_response functionresponse")

ROW_FIELDS = frozenset(
    (
        *(*CONVERSATION, *SYSTEM, *HISTORY, *PROMPT, *CONTEXT, *CHOICES, *REASONING, *ANSWER, *CHOICE_ANSWER),
        *(*REFERENCE_ANSWER, *TOOLS, *TEMPLATE_OPTIONS, *SEGMENTS, *TEXT, "input_ids"),
        *(name for comparison in COMPARISONS for name in comparison[:2]),
    )
)
