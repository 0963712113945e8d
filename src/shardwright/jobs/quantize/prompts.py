"""The prompts from which a model writes its own samples. They are model-written, and only set a subject and a form."""

from random import Random
from typing import Any

from shardwright.data.chat.borders import THINKING_SWITCHES
from shardwright.data.chat.messages import Message
from shardwright.data.examples import Chat

CHATS, CODE, PROSE = "chats", "code", "prose"


def _listed(text: str) -> list[str]:
    return [part.strip(" \n").replace("~", "\n") for part in text.split("|")]


SUBJECTS = _listed(
    """
volcanoes | the Roman Republic | compound interest | sourdough bread | sleep | jazz | black holes | vaccines | chess |
inflation | the Silk Road | photosynthesis | electric cars | contract law | grief | marathon training | coral reefs |
the printing press | job interviews | neural networks | Buddhism | elections | beekeeping | diabetes | Gothic
architecture | probability | renting a flat | the Cold War | film editing | tides | raising children | prime numbers |
football | climate change | cryptography | Japanese cooking | free will | railways | antibiotics | opera | taxes |
dinosaurs | video games | learning a language | the Mongol Empire | solar panels | friendship | supply chains | poetry
| DNA | camping | social media | thermodynamics | gardening | the stock market | mythology | photography | earthquakes
| small businesses | dogs | linear algebra | fashion | human rights | space travel""".replace("\n", " ")
)
TASKS = _listed(
    """
parses a log file | merges two sorted lists | caches recent results | validates an email address | finds the shortest
path in a graph | uploads a file with retries | sums orders by customer | draws a histogram | limits the rate of
requests | walks a directory tree | multiplies matrices | reads a configuration | schedules jobs by priority | removes
duplicate records | serves a to-do list | converts dates between time zones | trains a classifier | tokenizes an
expression | compresses a string | simulates a bank account""".replace("\n", " ")
)
LANGUAGES = _listed("Python | Python | JavaScript | TypeScript | C++ | Rust | Go | Java | SQL | Bash")
REQUESTS = _listed("""Explain {subject} to someone who knows nothing about it. |
What do people most often get wrong about {subject}? |
Compare {subject} with {other}. Use a table if it helps. |
Write a short story in which {subject} and {other} both matter. |
I have to give a talk on {subject} next week and I'm nervous. Can you help me plan it? |
Write a poem about {subject}. |
hey, quick question: why should anyone care about {subject}? |
Give me ten facts about {subject}, as a numbered list. |
Draft a polite email to my manager, asking for {n} days off to attend a course on {subject}. |
Argue for and against teaching {subject} at school, and then say what you think. |
Pretend that you are an expert on {subject}, and that I am a sceptical journalist. Convince me. |
How has our understanding of {subject} changed over the last century? |
I've been reading about {subject} and honestly I'm confused. Where do I start, and what should I avoid? |
Return a JSON object that describes {subject}, with a title, a summary and five keywords. |
Write a {language} program that {task}, and explain how it works. |
My {language} code that {task} is too slow. What could be the cause, and how do I fix it? |
How would you test a {language} function that {task}? Show some examples. |
A shop sells {n} boxes a day at ${m} each, and sales grow by {k}% a week. What does it earn in three weeks? |
Solve {k}x + {n} = {m} step by step, and check the result. |
A bag has {n} red balls and {m} blue ones. I draw {k}. What is the chance that all are red? |
¿Puedes explicarme con detalle qué es importante saber sobre "{subject}"? |
Erkläre mir bitte ausführlich das Thema "{subject}". |
Peux-tu écrire un petit article en français sur « {subject} » ? |
请用中文详细介绍一下 {subject}。 |
Расскажи подробно на русском языке про «{subject}».""")
SYSTEMS = _listed("You are a helpful assistant. | You are a patient tutor. Use examples. | Answer briefly and frankly.")
OPENINGS = _listed("""{Subject}~~From the encyclopedia~~The history of {subject} |
Chapter {k}~~It was late in the autumn when |
"I never cared for {subject}," she said, and |
LONDON, March {k} - Officials said on Tuesday that {subject} |
Abstract~~We study the relation between {subject} and {other}. |
My dear brother,~~You ask what I have learned of {subject}, and I must confess that |
Posted {k} hours ago~~So I finally got into {subject}, and |
# A beginner's guide to {subject}~~ |
In 18{n}, the town |
Interviewer: How did you first come to {subject}?~Guest: |
Exercise {k}.{n}. Let $x$ be a real number such that |
The old man had lived alone for {n} years, and |
Review: {k} out of 10~~I bought this |
Section {n}. Terms and conditions~~({k}) The parties agree that |
{Subject} ({n} BC) was |
Era una mañana de invierno cuando |
Die Geschichte der Stadt beginnt im Jahr |
Il était une fois, dans un petit village,""")
FILES = _listed("""#!/usr/bin/env python3~\"\"\"A module that {task}.\"\"\"~~import |
# This function {task}.~def |
import unittest~~# Tests of the code that {task}.~class |
/**~ * A helper that {task}.~ */~export function |
// A program that {task}.~#include < |
//! A crate that {task}.~~use std:: |
// Package main {task}.~package main~~import ( |
/** A service that {task}. */~public class |
-- A query that {task}~SELECT |
#!/bin/bash~# A script that {task}.~set -e~ |
<!DOCTYPE html>~<html>~<head>~<title>{Subject}</title> |
# Deploys the service that {task}~apiVersion:""")
TRANSCRIPTS = _listed("""User: {request}~~Assistant: |
Q: {request}~~A: |
### Instruction:~{request}~~### Response:~ |
A conversation with an AI assistant, which gives helpful and detailed answers.~~Human: {request}~~AI:""")
# A tool's name, what it does, its arguments, and a request that calls for it.
TOOLS = [
    ("search", "Searches the web.", ["query"], "What is the latest news on {subject}?"),
    ("get_weather", "Gives a city's forecast.", ["city", "day"], "Will it rain in Lisbon in {k} days?"),
    ("calculate", "Evaluates arithmetic.", ["expression"], "What is {n} times {m}, divided by {k}?"),
    ("add_event", "Adds to the calendar.", ["title", "time"], "Book a lesson on {subject} for {k} pm tomorrow."),
    ("run_code", "Runs a program.", ["language", "code"], "Run some {language} that {task}."),
]


def _filled(text: str, random: Random) -> str:
    subject, other = random.sample(SUBJECTS, 2)
    words = {"subject": subject, "Subject": subject[0].upper() + subject[1:], "other": other}
    numbers = {"k": random.randint(2, 9), "n": random.randint(10, 99), "m": random.randint(100, 999)}
    return text.format(task=random.choice(TASKS), language=random.choice(LANGUAGES), **words, **numbers)


def opening(kind: str, turn: int, random: Random) -> str:
    """Returns the start of a text, a source file or a chat in plain text. Successive turns go through all the forms."""
    forms = {CODE: FILES, PROSE: OPENINGS, CHATS: TRANSCRIPTS}[kind]
    return _filled(forms[turn % len(forms)].replace("{request}", _request(turn)), random)


def _request(turn: int) -> str:
    return REQUESTS[7 * turn % len(REQUESTS)]


def chats(turn: int, random: Random) -> list[Chat]:
    """Returns a chat that ends in a request, and then plainer ones, for a template that rejects it.

    One in six offers tools, and one in five has a system message. Every other one asks for reasoning.
    """
    asked = [Message("user", _filled(_request(turn), random))]
    options = dict.fromkeys(THINKING_SWITCHES, turn % 2 == 0)
    found = [Chat(asked, [], options=options), Chat(asked, [])]
    if turn % 6 == 3:
        offered = random.sample(TOOLS, 2)
        wish = Message("user", _filled(random.choice(offered)[3], random))
        return [Chat([wish], [], given={"tools": [_schema(*tool[:3]) for tool in offered]}, options=options), *found]
    if turn % 5 == 4:
        return [Chat([Message("system", random.choice(SYSTEMS)), *asked], [], options=options), *found]
    return found


def _schema(name: str, description: str, arguments: list[str]) -> dict[str, Any]:
    properties = {one: {"type": "string", "description": f"The {one}."} for one in arguments}
    parameters = {"type": "object", "properties": properties, "required": arguments}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
