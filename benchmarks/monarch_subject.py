"""Monarch calls only those methods of an `Actor` that are marked as endpoints."""

from monarch.actor import Actor, endpoint

from benchmarks.subject import Subject


class MonarchSubject(Subject, Actor):
    add = endpoint(Subject.add)
    observe = endpoint(Subject.observe)
