"""The example page, in a real browser. Replies wait at gates, so no test races one."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from trio_agent import Agent, Continue
from trio_agent.stores import PostgresStore
from trio_agent.testing import ScriptedModel, Turn

from .browser import EXAMPLE, Site, expect, run_chromium, saying
from .support import PATIENCE

STOPPED = "This reply was stopped."
CRASHED = "The server that was writing this reply went down."
FAILED = "This reply failed: the connection to the model broke off."
OFFLINE = saying("This page may be out of date")


@pytest.fixture(scope="module")
def shared_site(server, tmp_path_factory):
    server.start()
    with run_chromium() as chromium:
        site = Site(chromium, server.create(), tmp_path_factory.mktemp("gates"))
        try:
            site.start_worker()
            site.start_worker()
            yield site
        finally:
            site.close()


@pytest.fixture
def site(shared_site, request):
    with shared_site.test(request.node.name):
        yield shared_site


def in_store(site, function):
    """Do something behind the page's back."""

    async def main():
        async with PostgresStore(site.database.url) as store:
            await function(store)

    with ThreadPoolExecutor() as pool:  # Playwright has an event loop in this thread.
        pool.submit(trio.run, main).result()


# Two tabs on two workers


def test_two_tabs_see_one_story_and_either_can_answer(site):
    first, second = tabs = [site.tab(worker) for worker in site.workers[:2]]
    first.send("talk")
    second.shows("talk", "One,")
    site.open_gates("two", "three")
    second.shows("talk", "One, two, three.")
    second.is_idle()

    second.send("deploy site")
    for tab in tabs:
        tab.offers("Approve", "Deny")
    first.press("Approve")
    for tab in tabs:
        tab.shows("talk", "One, two, three.", "deploy site", "Running…")
        tab.offers()
    site.open_gates("deploy")
    for tab in tabs:
        tab.shows("talk", "One, two, three.", "deploy site", "Done", "All done.")
        tab.is_idle()


def test_stop_reaches_the_other_worker_and_spares_a_reply_that_the_tab_never_showed(site):
    first, second = (site.tab(worker) for worker in site.workers[:2])
    first.send("talk")
    second.shows("talk", "One,")
    second.press("Stop")
    first.shows("talk", "One,", STOPPED)

    first.send("build old")
    story = ["talk", "One,", STOPPED, "build old"]
    second.shows(*story, "Running…")
    held = []
    second.page.route("**/stop", lambda route: held.append(route))
    with second.page.expect_request("**/stop"):
        second.press("Stop")
    site.open_gates("build")
    first.shows(*story, "Done", "All done.")
    first.is_idle()
    first.send("talk again")
    story += ["Done", "All done.", "talk again"]
    second.shows(*story, "One,")
    with second.page.expect_response("**/stop"):
        held[0].continue_()
    site.open_gates("two", "three")
    second.shows(*story, "One, two, three.")
    second.is_idle()


def test_sending_steers_a_reply_on_another_worker(site):
    first, second = (site.tab(worker) for worker in site.workers[:2])
    first.send("endless")
    second.shows("endless", "Running…")
    second.is_building()
    second.send("quickly")
    expect(second.outbox).to_contain_text("Waiting to join the reply")
    site.open_gates("build")
    for tab in (first, second):
        expect(tab.page.locator("#transcript .prompt p")).to_have_text(["endless", "quickly"])
        expect(tab.page.locator(".answer")).to_have_text("You said: quickly")
        expect(tab.page.locator(".note")).to_have_count(0)
    expect(second.outbox).to_have_count(0)
    expect(second.box).to_have_value("")


def test_steering_that_a_stop_overtakes_goes_back_into_the_box(site):
    tab = site.tab()
    tab.send("build site")
    tab.is_building()
    for text in "abcd":
        tab.send(text)
    expect(tab.problem).to_contain_text("too many other messages")
    expect(tab.outbox).to_have_count(3)
    tab.press("Stop")
    tab.shows("build site", "Cut short", STOPPED)
    expect(tab.outbox).to_have_count(0)
    expect(tab.problem).to_contain_text("the reply ended before")
    expect(tab.box).to_have_value("a\n\nb\n\nc\n\nd")


# Reloads, outages and crashes


def test_a_reply_goes_on_through_a_reload(site):
    tab = site.tab()
    tab.send("talk")
    tab.shows("talk", "One,")
    tab.page.reload()
    tab.shows("talk", "One,")
    expect(tab.status).to_have_text("Replying…")
    site.open_gates("two")
    tab.shows("talk", "One, two,")
    tab.page.reload()
    site.open_gates("three")
    tab.shows("talk", "One, two, three.")
    tab.is_idle()


def test_an_outage_keeps_the_text_and_the_draft_and_mends_itself(site):
    tab, witness = site.tab(), site.tab()
    tab.send("talk")
    tab.shows("talk", "One,")
    tab.link.go_down()
    expect(tab.status).to_have_text(OFFLINE)
    tab.send("hello?")
    expect(tab.problem).to_contain_text("the server could not be reached")
    expect(tab.box).to_have_value("hello?")
    site.open_gates("two")
    witness.shows("talk", "One, two,")
    tab.shows("talk", "One,")

    tab.link.come_back()
    tab.shows("talk", "One, two,")
    site.open_gates("three")
    tab.shows("talk", "One, two, three.")
    tab.is_idle()


def test_a_connection_that_falls_silent_is_replaced(site):
    witness = site.tab(site.workers[1])
    tab = site.tab(locale="en")  # Any option gives it a browser context, and so a clock, to itself.
    tab.page.clock.install()
    witness.send("deploy site")
    tab.offers("Approve", "Deny")
    tab.link.lose_answers(to="/events")
    witness.press("Deny")
    witness.shows("deploy site", "Denied", "All done.")
    witness.is_idle()  # Until then, a second answer is refused because the chat is busy.
    tab.offers("Approve", "Deny")
    tab.press("Approve")
    expect(tab.problem).to_contain_text("no longer waiting")
    tab.page.clock.fast_forward("01:00")
    tab.shows("deploy site", "Denied", "All done.")
    tab.offers()


def test_a_hidden_tab_lets_its_connection_go_and_catches_up(site):
    def set_hidden(value):
        script = """value => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        tab.page.evaluate(script, value)

    tab = site.tab()
    tab.send("one")
    tab.shows("one", "You said: one")
    tab.is_idle()
    with tab.page.expect_event("requestfailed", lambda request: "/events" in request.url):
        set_hidden(True)
    site.post("reply", prompt="two")
    set_hidden(False)
    tab.shows("one", "You said: one", "two", "You said: two")
    tab.is_idle()

    set_hidden(True)  # Now its cursor goes stale.
    in_store(site, lambda store: store.delete(site.chat))
    site.post("reply", prompt="anew")
    set_hidden(False)
    tab.shows("anew", "You said: anew")
    expect(tab.problem).to_contain_text("deleted or replaced")


def test_a_killed_worker_shows_as_such_and_another_continues(site):
    doomed = site.start_worker()
    tab, witness = site.tab(doomed), site.tab()
    tab.send("talk")
    for each in (tab, witness):
        each.shows("talk", "One,")
    doomed.kill()
    expect(tab.status).to_have_text(OFFLINE)
    tab.link.target = site.workers[1].port  # As a load balancer would.
    site.database.sql(  # We will not wait for its lease to run out.
        "UPDATE trio_agent_conversations SET expires = now() WHERE id = %s", site.chat
    )
    witness.shows("talk", "One,", CRASHED)
    witness.page.reload()
    for each in (witness, tab):
        each.shows("talk", "One,", CRASHED)
    site.open_gates("two", "three")
    tab.press("Continue")
    for each in (tab, witness):
        each.shows("talk", "One,", CRASHED, "One, two, three.")
        each.offers()


def test_a_call_that_a_shutdown_cut_off_runs_again(site):
    leaving = site.start_worker()
    tab, witness = site.tab(leaving), site.tab()
    tab.send("build site")
    witness.is_building()
    leaving.process.send_signal(signal.SIGTERM)
    note = "The server shut down before this reply was finished."
    witness.shows("build site", "Cut off, outcome unknown", note)
    assert leaving.process.wait(PATIENCE) == 0
    site.open_gates("build")
    witness.press("Continue")
    witness.shows("build site", "Done", note, "All done.")


# How replies end


def test_every_ending_is_told_in_plain_words_also_after_a_reload(site):
    tab, story = site.tab(), []
    tab.send("deploy site")
    tab.offers("Approve", "Deny")
    tab.press("Stop")
    story += ["deploy site", "Not run", STOPPED]
    tab.shows(*story)
    site.open_gates("build")
    endings = {
        "content_filter": ["As far as", saying("declined to answer")],
        "costly": ["Not run", saying("reached the server's limit")],
        "length": ["As far as", saying("cut off at the model's length limit")],
        "fail": ["Half an", FAILED],
    }
    for prompt, lines in endings.items():
        tab.send(prompt)
        story += [prompt, *lines]
        tab.shows(*story)
    tab.page.reload()
    tab.shows(*story)
    tab.offers("Try again")
    site.open_gates("mended")
    tab.press("Try again")
    tab.shows(*story, "You said: fail")
    tab.offers()


def test_text_that_is_retried_or_replaced_leaves_the_page(site):
    async def replace(store, position, prompt):
        conversation = await store.load(site.chat)
        agent = Agent(ScriptedModel([Turn(text="Anew.")]))
        await agent.run(prompt, conversation, replacing=conversation.messages[position].id)

    tab = site.tab()
    tab.send("flaky")
    tab.shows("flaky", "A false start")
    site.open_gates("mended", "build")
    tab.shows("flaky", "You said: flaky")
    tab.is_idle()
    tab.send("build site")
    tab.shows("flaky", "You said: flaky", "build site", "Done", "All done.")
    tab.is_idle()
    in_store(site, lambda store: replace(store, 3, Continue()))  # It has a call, and no text.
    tab.shows("flaky", "You said: flaky", "build site", "Anew.")
    in_store(site, lambda store: replace(store, 0, "edited"))
    tab.shows("edited", "Anew.")
    tab.page.reload()
    tab.shows("edited", "Anew.")


def test_several_calls_and_those_of_a_subagent_are_answered_one_by_one(site):
    tab = site.tab()
    site.open_gates("deploy")
    tab.send("both")
    tab.offers("Approve", "Deny", "Approve", "Deny")
    tab.button("Approve").first.dblclick()
    tab.shows("both", "Done", "Needs approval")
    tab.press("Deny")
    story = ["both", "Done", "Denied", "All done."]
    tab.shows(*story)
    tab.is_idle()

    tab.send("delegate")
    tab.offers("Approve", "Deny")
    tab.page.reload()
    tab.shows(*story, "delegate", "Running…", "Needs approval")
    tab.press("Approve")
    tab.shows(*story, "delegate", "Done", "Done", "All done.", "All done.")


# Writing, focus and looks


def test_focus_is_never_lost(site):
    tab, other = site.tab(), site.tab()
    expect(tab.box).to_be_focused()
    site.open_gates("deploy")
    for button in ("Approve", "Deny", "Stop"):
        tab.send("deploy site")
        tab.offers("Approve", "Deny")
        tab.press(button)
        tab.is_idle()
        expect(tab.box).to_be_focused()
    tab.press("Continue")
    tab.offers()
    tab.is_idle()
    expect(tab.box).to_be_focused()

    for button in ("Approve", "Stop"):  # Another tab takes the button away.
        tab.send(f"deploy {button}")
        expect(other.page.locator(".call").last).to_contain_text(f'"{button}"')
        tab.offers("Approve", "Deny")
        tab.button(button).focus()
        other.press("Deny")
        tab.is_idle()
        expect(tab.box).to_be_focused()
    expect(tab.page.locator("[aria-live=polite]")).to_have_text("All done.")


def test_line_breaks_and_drafts_are_kept_and_each_chat_has_its_own(site):
    def go_to(name):  # By keyboard, since a click is lost if the list is redrawn in its middle.
        tab.page.get_by_role("link", name=name).press("Enter")

    tab = site.tab()
    expect(tab.box).to_be_focused()  # A browser may apply autofocus after the page has loaded.
    tab.page.keyboard.insert_text("first\n  second")  # As pasting does.
    tab.box.press("Shift+Enter")
    tab.page.keyboard.type("third")
    text = "first\n  second\nthird"
    tab.page.reload()
    expect(tab.box).to_have_value(text)
    tab.box.press("Enter")
    tab.shows(text, f"You said: {text}")
    assert tab.page.locator("#transcript .prompt p").inner_text() == text
    tab.is_idle()

    tab.box.fill("for later")
    go_to("New chat")
    expect(tab.box).to_have_value("")
    tab.page.wait_for_url("**/?chat=*")
    tab.box.fill("for a new chat")
    go_to("first second third")
    tab.shows(text, f"You said: {text}")
    expect(tab.box).to_have_value("for later")
    expect(tab.page.locator("[aria-current=page]")).to_contain_text("first second third")
    go_to("New chat")
    expect(tab.box).to_have_value("for a new chat")


def test_a_message_on_its_way_is_neither_lost_nor_left_to_be_sent_twice(site):
    tab = site.tab()
    tab.page.route("**/reply", lambda route: None)  # It never gets there.
    tab.send("one")
    expect(tab.outbox).to_contain_text("Sending")
    tab.page.reload()
    expect(tab.box).to_have_value("one")

    site.post("reply", prompt="one")  # After all, it does.
    tab.shows("one", "You said: one")
    expect(tab.box).to_have_value("")


def test_all_text_is_shown_as_text_and_fits_a_phone(site):
    html = "<img src=x onerror=alert(1)>"
    site.chat += f"/{html}"
    phone = {"viewport": {"width": 340, "height": 640}, "has_touch": True, "is_mobile": True}
    tab = site.tab(color_scheme="dark", **phone)
    site.open_gates("build")
    tab.box.fill(prompt := f"html {html} {'w' * 200}")
    tab.button("Send").tap()
    tab.shows(prompt, html, "Done", "All done.")
    expect(tab.page.get_by_text("All done.").first).to_be_in_viewport()
    tab.button("Chats").tap()
    expect(tab.page.get_by_role("link", name=html)).to_be_visible()
    for part in (".reasoning p", ".call code", ".call samp"):
        expect(tab.page.locator(part)).to_contain_text(html)
    assert tab.page.locator("img").count() == 0
    # The arguments end in a right-to-left override, a letter and an invisible tag.
    expect(tab.page.locator(".call code")).to_contain_text(r"\u202eé\udb40\udc41")
    for part in map(tab.page.locator, ("html", "nav", "#log")):
        assert part.evaluate("element => element.scrollWidth") <= 340


def test_the_example_as_the_docs_run_it(site, tmp_path):
    command = [sys.executable, EXAMPLE, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1]
            tab = site.tab(port=int(port))
            expect(tab.page.get_by_text("The model is scripted")).to_be_visible()
            tab.send("the docs")
            expect(tab.page.get_by_role("group", name="Tool build")).to_contain_text("the docs")
            process.terminate()
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


# Last, since it breaks the connections of the workers that the tests share.
def test_the_page_says_when_the_database_is_down(site, server):
    tab = site.tab()
    tab.send("one")
    tab.shows("one", "You said: one")
    tab.is_idle()
    server.crash()
    try:
        tab.page.reload()
        expect(tab.status).to_contain_text("the server could not use its database")
        tab.send("one")
        expect(tab.problem).to_contain_text("could not use its database")
    finally:
        server.start()
    tab.shows("one", "You said: one")
    tab.is_idle()
    expect(tab.box).to_have_value("one")  # The first "one" is not mistaken for it.
