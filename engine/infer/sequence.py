"""Tracks one request while it is being decoded, and turns the tokens that are chosen for it into its reply."""

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.infer.detokenizer import Detokenizer
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken


class ActiveSequence:
    """Holds a request's state on the host, which outlasts a preemption."""

    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer | None) -> None:
        self.reply = GenerationReply(request)
        self.tokens = list(request.prompt)  # The prompt, followed by the generated tokens.
        self.max_inputs = len(request.prompt) + request.max_new_tokens - 1  # The last token is never fed back.
        # The next position for which the model's choice or score is needed.
        self.next_needed = min(request.scored_from or len(request.prompt), len(request.prompt))
        self.matcher = request.grammar() if request.grammar else None
        self.pauses: set[int] = set()  # The lengths at which waiting requests will share this one's cache.
        self.follows: tuple[ActiveSequence, int] | None = None  # The request and the pause that this one waits for.
        self._text = Detokenizer(tokenizer, request.prompt, request.stop_strings) if tokenizer else None

    @property
    def is_following(self) -> bool:
        """Returns whether another request is still prefilling the prefix that this one will share."""
        return self.follows is not None and self.follows[1] in self.follows[0].pauses

    def add(self, choice: ScoredToken) -> None:
        """Adds the token or the score for the position `next_needed` to the reply."""
        reply = self.reply
        is_last = self.next_needed == self.max_inputs
        has_stopped = False
        if self.next_needed < len(reply.request.prompt):
            reply.prompt_tokens.append(choice)
        else:
            self.tokens.append(choice.token)
            reply.tokens.append(choice)
            has_stopped = choice.token in reply.request.stop_ids
            if self.matcher and not has_stopped:
                self.matcher.accept(choice.token)
            if self._text:
                self._text.add(choice.token, is_last=is_last or has_stopped)
                reply.text = self._text.text
                has_stopped = has_stopped or self._text.has_stopped
        self.next_needed += 1
        if is_last or has_stopped:
            reply.finish_reason = "stop" if has_stopped else "length"
