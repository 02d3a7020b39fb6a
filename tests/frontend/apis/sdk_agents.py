"""An agent on each API, which keeps its history as the official SDK's documentation shows.

`ask` returns the reply's calls as (id, name, arguments), and adds the reply to the history.
"""

import json


class ChatAgent:
    def __init__(self, clients, model, functions, rng, effort):
        self.clients, self.model, self.functions, self.rng, self.effort = (
            clients,
            model,
            functions,
            rng,
            effort,
        )
        self.history = []

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def fields(self, tools):
        return {"model": self.model, **({"tools": tools} if tools else {})}

    def ask(self, stream):
        request = self.fields([{"type": "function", "function": each} for each in self.functions])
        request |= {
            "messages": self.history,
            "extra_body": {"chat_template_kwargs": {"enable_thinking": True}},
        }
        request |= {"reasoning_effort": self.effort} if self.effort else {}
        completions = self.clients.openai.chat.completions
        if stream:
            with completions.stream(**request) as events:
                message = events.until_done().current_completion_snapshot.choices[0].message
        else:
            message = completions.create(**request).choices[0].message
        self.history.append(message.to_dict(warnings=False))
        return [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class MessagesAgent(ChatAgent):
    def ask(self, stream):
        tools = [
            {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
            for each in self.functions
        ]
        request = self.fields(tools) | {"messages": self.history, "max_tokens": 4000}
        request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
        messages = self.clients.anthropic.messages
        if stream:
            with messages.stream(**request) as events:
                blocks = events.get_final_message().content
        else:
            blocks = messages.create(**request).content
        self.history.append({"role": "assistant", "content": blocks})
        return [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]

    def answer(self, results):
        self.say([{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results])


class ResponsesAgent(ChatAgent):
    def ask(self, stream):
        request = self.fields([{"type": "function", **each} for each in self.functions])
        request |= {"input": self.history, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
        request |= {"store": False, "include": self.rng.choice([[], ["reasoning.encrypted_content"]])}
        request |= {"reasoning": {"summary": self.rng.choice([None, "auto"]), "effort": self.effort}}
        responses = self.clients.openai.responses
        if stream:
            with responses.stream(**request) as events:
                items = events.get_final_response().output
        else:
            items = responses.create(**request).output
        self.history += [item.to_dict(warnings=False) for item in items]
        return [(i.call_id, i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"]

    def answer(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": id, "output": text} for id, text in results
        ]


AGENTS = {"chat": ChatAgent, "messages": MessagesAgent, "responses": ResponsesAgent}
