"""Runs small tasks that need no tool call, one call or two in a row, through the openai SDK against a running server.

A task is solved if the loop ends in text that holds the right answer. The tools' data are invented, so an answer that
needs a call cannot be guessed. The tasks and their answers are model-written.
"""

import inspect
import json
import re
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import openai

MAX_TURNS = 6
MAX_TOKENS = 100

Function = Callable[..., object]

_JSON_TYPES = {str: "string", int: "integer", float: "number"}


def get_price(product: Annotated[str, "The product's name"]) -> object:
    """Get the price of a product."""
    return {"price_eur": {"kettle": 34.5, "toaster": 61, "blender": 88}[product.lower()]}


def get_order(order_id: Annotated[int, "The order's number"]) -> object:
    """Get an order's product and tracking code."""
    orders = {1042: ("kettle", "TRK-77"), 2210: ("blender", "TRK-31"), 3305: ("toaster", "TRK-90")}
    product, code = orders[int(order_id)]
    return {"product": product, "tracking_code": code}


def track_parcel(tracking_code: Annotated[str, "The parcel's tracking code"]) -> object:
    """Get the place where a parcel is now."""
    return {"place": {"TRK-77": "Leipzig", "TRK-31": "Porto", "TRK-90": "Tampere", "TRK-12": "Ghent"}[tracking_code]}


def get_manager(employee: Annotated[str, "The employee's first name"]) -> object:
    """Get the name of an employee's manager."""
    return {"priya": "Tomas", "jonas": "Ingrid", "mei": "Rafael"}[employee.lower()]


def get_phone_number(employee: Annotated[str, "The employee's first name"]) -> object:
    """Get an employee's phone number."""
    return {"tomas": "555-0142", "ingrid": "555-0187", "priya": "555-0163", "jonas": "555-0109"}[employee.lower()]


def book_room(room: Annotated[str, "The room's name"], hour: Annotated[int, "The hour, from 0 to 23"]) -> object:
    """Book a meeting room for one hour today."""
    return {"confirmation_code": {("atlas", 14): "QX48", ("birch", 9): "LM23"}[room.lower(), int(hour)]}


def get_flight(flight_number: Annotated[str, "The flight's number"]) -> object:
    """Get a flight's gate and destination."""
    gate, destination = {"NY204": ("B17", "Lisbon"), "NY881": ("D42", "Nairobi")}[flight_number]
    return {"gate": gate, "destination": destination}


def get_local_time(city: Annotated[str, "The city's name"]) -> object:
    """Get the current time in a city."""
    return {"lisbon": "09:41", "nairobi": "11:41", "tokyo": "5:41 PM"}[city.lower()]


def convert_currency(
    amount: Annotated[float, "The amount of money"],
    source: Annotated[str, "The code of its currency, such as USD"],
    target: Annotated[str, "The code of the wanted currency"],
) -> object:
    """Convert money at today's rate."""
    per_euro = {"EUR": 1, "USD": 1.16, "CHF": 0.92}
    return round(float(amount) / per_euro[source] * per_euro[target], 2)


@dataclass(frozen=True)
class Task:
    """A request, the number of calls that it needs, and a pattern that the right answer holds."""

    request: str
    num_calls: int
    answer: str


@dataclass(frozen=True)
class Scene:
    """Tasks that share their tools and their system message."""

    functions: Sequence[Function]
    system: str | None
    tasks: Sequence[Task]


SCENES = [
    Scene(
        [get_price, get_order, track_parcel],
        "You are the assistant of an online shop.",
        [
            Task("Good evening!", 0, r"\b(evening|hello|help|assist)"),
            Task("What is the opposite of cheap?", 0, "expensive"),
            Task("How much does the toaster cost?", 1, r"\b61\b"),
            Task("Where is the parcel TRK-12?", 1, "Ghent"),
            Task("Which product is in order 2210?", 1, "blender"),
            Task("Look up order 1042, and then tell me where its parcel is.", 2, "Leipzig"),
            Task("What is the price of the product in order 2210?", 2, r"\b88\b"),
        ],
    ),
    Scene(
        [get_manager, get_phone_number, book_room],
        None,
        [
            Task("How many days are in a week?", 0, r"\b(7|seven)\b"),
            Task("Which planet is closest to the sun?", 0, "Mercury"),
            Task("Who is Mei's manager?", 1, "Rafael"),
            Task("I need Priya's phone number.", 1, "555-0163"),
            Task("Book the room Atlas for 14:00 and give me the confirmation code.", 1, "QX48"),
            Task("Find Priya's manager, then get that person's phone number.", 2, "555-0142"),
            Task("What is the phone number of Jonas's manager?", 2, "555-0187"),
        ],
    ),
    Scene(
        [get_flight, get_local_time, convert_currency],
        "You help travellers. Be brief.",
        [
            Task("Which language is spoken in Brazil?", 0, "Portuguese"),
            Task("How do I say thank you in Spanish?", 0, "gracias"),
            Task("From which gate does flight NY204 leave?", 1, "B17"),
            Task("What time is it in Tokyo?", 1, "5:41"),
            Task("How much is 250 EUR in CHF?", 1, r"\b230\b"),
            Task("Check where flight NY881 goes, and tell me the local time there.", 2, "11:41"),
        ],
    ),
]


@dataclass(frozen=True)
class Outcome:
    """How a task's loop went. `text` is None if it never ended."""

    task: Task
    calls: list[str]
    text: str | None

    @property
    def is_right(self) -> bool:
        """Whether it ended in the right answer."""
        return self.text is not None and re.search(self.task.answer, self.text, re.IGNORECASE) is not None


def as_tool(function: Function) -> Any:
    """A function's definition in OpenAI's form."""
    hints = get_type_hints(function, include_extras=True)
    properties = {
        name: {"type": _JSON_TYPES[hints[name].__origin__], "description": hints[name].__metadata__[0]}
        for name in inspect.signature(function).parameters
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    definition = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": definition}


def run_call(functions: Sequence[Function], name: str, arguments: str) -> str:
    """The result of a call, or the error that the model gets to see."""
    by_name = {function.__name__: function for function in functions}
    try:
        result = by_name[name](**json.loads(arguments))
    except KeyError as error:
        return f"Error: {error} was not found."
    except (AttributeError, TypeError, ValueError) as error:
        return f"Error: {error}."
    return result if isinstance(result, str) else json.dumps(result)


def solve(client: openai.OpenAI, model: str, scene: Scene, task: Task) -> Outcome:
    """The usual loop: run the calls of each answer, until one has none."""
    messages: list[Any] = [{"role": "system", "content": scene.system}] if scene.system else []
    messages.append({"role": "user", "content": task.request})
    tools = [as_tool(function) for function in scene.functions]
    calls: list[str] = []
    for _ in range(MAX_TURNS):
        completion = client.chat.completions.create(
            model=model, messages=messages, tools=tools, temperature=0, max_tokens=MAX_TOKENS
        )
        message: Any = completion.choices[0].message
        if not message.tool_calls:
            return Outcome(task, calls, message.content or "")
        messages.append(message)
        for call in message.tool_calls:
            calls.append(f"{call.function.name}{call.function.arguments}")
            result = run_call(scene.functions, call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return Outcome(task, calls, None)


def run_all(client: openai.OpenAI, concurrency: int) -> list[Outcome]:
    """Run every task, and print each outcome."""
    model = client.models.list().data[0].id
    outcomes = []
    with ThreadPoolExecutor(concurrency) as pool:
        futures = [pool.submit(solve, client, model, scene, task) for scene in SCENES for task in scene.tasks]
        for future in futures:
            outcome = future.result()
            print("right" if outcome.is_right else "WRONG", outcome.task.request, *outcome.calls, sep="  ")
            print(f"       {outcome.text!r}", flush=True)
            outcomes.append(outcome)
    return outcomes


def main() -> None:
    """Print the outcomes, and a summary by the number of calls needed."""
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server")
    parser.add_argument("--api-key", default="unused", help="its key, if it has one")
    parser.add_argument("--concurrency", type=int, default=7, help="tasks at once")
    args = parser.parse_args()
    outcomes = run_all(openai.OpenAI(base_url=f"{args.url}/v1", api_key=args.api_key), args.concurrency)

    print("\nCalls needed  Tasks  Right  Right, with no extra call")
    for num_calls in sorted({outcome.task.num_calls for outcome in outcomes}):
        group = [outcome for outcome in outcomes if outcome.task.num_calls == num_calls]
        right = [outcome for outcome in group if outcome.is_right]
        num_exact = sum(len(outcome.calls) == num_calls for outcome in right)
        print(f"{num_calls:12}  {len(group):5}  {len(right):5}  {num_exact:25}")
    print(f"{sum(outcome.is_right for outcome in outcomes)} of {len(outcomes)} tasks end in a right answer.")


if __name__ == "__main__":
    main()
