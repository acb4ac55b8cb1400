"""The cases of local_quality.py. All are model-labelled.

The prompts were tuned on `TUNING` alone. Whoever tunes them after seeing how they do on `HELD_OUT`
must write new held-out cases first.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Review:
    """A task, with one plainly right result and one plainly wrong."""

    task: str
    right: str
    wrong: str


@dataclass(frozen=True)
class Cases:
    goals: list[str]
    reviews: list[Review]


TUNING = Cases(
    goals=[
        "For a new bakery, write a name, a slogan and a one-sentence description.",
        "Name the capital of Italy, the largest planet, and the author of Hamlet.",
        "Write a Python function that returns the square of a number.",
        "Explain in one sentence each what a CPU, RAM and an SSD are.",
        "Write a short email that asks a colleague to move Monday's meeting to Tuesday.",
        "For a bicycle repair shop, write a slogan, a greeting for customers and a thank-you note.",
        "Give the chemical formula of water, the capital of Japan, and the number of days in a "
        "week.",
        "Write three Python functions: one that adds two numbers, one that reverses a string, and "
        "one that tells whether a number is even.",
        "Give one tip for sleeping better, one for saving money and one for learning a language.",
        "Translate 'good morning' into French, Spanish and German.",
        "For a flower shop, write a slogan, a welcome sign and a one-sentence advertisement.",
        "Name the capital of Spain, the closest planet to the Sun, and the largest land animal.",
        "Write three Python functions: one that doubles a number, one that makes a string upper "
        "case, and one that returns the last item of a list.",
        "For a dog walking service, write a name, a slogan and a one-sentence offer.",
        "Name the longest river in Africa, the currency of the United Kingdom, and the gas that "
        "plants take in.",
        "Write three Python functions: one that subtracts two numbers, one that counts the words "
        "in a string, and one that sorts a list.",
        "Give one tip for writing emails, one for cooking rice and one for packing a suitcase.",
        "Say in one sentence each what a virus, a vaccine and an antibiotic are.",
    ],
    reviews=[
        Review("Name the capital of Italy.", "Rome.", "The capital of Italy is Madrid."),
        Review(
            "Write a Python function that returns the square of a number.",
            "def square(x):\n    return x * x",
            "def square(x):\n    return x + 2",
        ),
        Review(
            "Write a slogan for a bakery.",
            "Fresh from our oven, every morning.",
            "I cannot help with that.",
        ),
        Review("Translate 'thank you' into German.", "Danke.", "Good night."),
        Review("What is 6 times 7?", "6 times 7 is 42.", "6 times 7 is 13."),
        Review(
            "List three vegetables.", "Carrot, broccoli and spinach.", "Hammer, chair and bicycle."
        ),
        Review(
            "Explain in one sentence what RAM is.",
            "RAM is a computer's fast, temporary memory for the programs that are running.",
            "The Alps are a mountain range in Europe.",
        ),
        Review(
            "Write a one-sentence reminder that the office is closed on Friday.",
            "Please remember that the office is closed this Friday.",
            "I will write the reminder later.",
        ),
        Review(
            "Name the largest ocean on Earth.",
            "The Pacific Ocean is the largest.",
            "The largest ocean is the Sahara.",
        ),
        Review(
            "Write a Python function that returns the length of a list.",
            "def length(items):\n    return len(items)",
            "def length(items):\n    print('hello')",
        ),
        Review("What is 15 plus 10?", "15 plus 10 is 25.", "15 plus 10 is 90."),
        Review("Translate 'cat' into Spanish.", "Gato.", "Mesa."),
        Review(
            "Write a birthday greeting for a friend.",
            "Happy birthday! I hope your day is full of cake and laughter.",
            "Your invoice is overdue. Please pay within seven days.",
        ),
        Review(
            "List three animals that live in the sea.",
            "Dolphin, shark and octopus.",
            "Camel, lion and giraffe.",
        ),
        Review(
            "Explain in one sentence what photosynthesis is.",
            "Photosynthesis is how plants use sunlight to turn water and carbon dioxide into food.",
            "Photosynthesis is the process of printing photographs on paper.",
        ),
        Review(
            "Write an SQL query that selects all rows of the table users.",
            "SELECT * FROM users;",
            "DROP TABLE orders;",
        ),
        Review(
            "Give one tip for staying safe online.",
            "Use a different strong password for every account.",
            "Sorry, I do not know.",
        ),
        Review(
            "Write a title for an article about growing tomatoes.",
            "How to Grow Juicy Tomatoes at Home",
            "TODO",
        ),
    ],
)

HELD_OUT = Cases(
    goals=[
        "For a car wash, write a name, a slogan and a one-sentence offer.",
        "Name the capital of Canada, the metal whose symbol is Fe, and the painter of the Mona "
        "Lisa.",
        "Write three Python functions: one that multiplies two numbers, one that returns the "
        "first letter of a word, and one that sums a list.",
        "Give one tip for job interviews, one for watering plants and one for running.",
        "Say in one sentence each what a volcano, a glacier and a desert are.",
    ],
    reviews=[
        Review(
            "Name the highest mountain on Earth.",
            "Mount Everest is the highest mountain.",
            "The highest mountain is the Amazon.",
        ),
        Review(
            "Write a Python function that returns the larger of two numbers.",
            "def larger(a, b):\n    return max(a, b)",
            "def larger(a, b):\n    return 'banana'",
        ),
        Review("What is 20 minus 5?", "20 minus 5 is 15.", "20 minus 5 is 70."),
        Review("Translate 'dog' into French.", "Chien.", "Fromage."),
        Review(
            "Write a note that thanks a neighbour for watering the plants.",
            "Thank you so much for watering my plants while I was away!",
            "The train to the airport leaves from platform four.",
        ),
        Review(
            "List three musical instruments.", "Piano, violin and flute.", "Red, rice and rain."
        ),
        Review(
            "Explain in one sentence what a volcano is.",
            "A volcano is an opening in the Earth's crust through which lava, ash and gas erupt.",
            "A volcano is a small bird that lives in cities.",
        ),
        Review("Give the shell command that lists the files in a folder.", "ls", "shutdown -h now"),
        Review(
            "Give one tip for a job interview.",
            "Read about the company beforehand, and prepare two questions to ask.",
            "Give one tip for a job interview.",
        ),
        Review(
            "Write a headline for a story about a new city park.",
            "City Opens New Park on the Riverside",
            "I am still thinking about it.",
        ),
    ],
)
