"""The page at /, in headless Chromium."""

import shutil

import pytest
from support.serving import chromium

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def test_the_page_chats_and_draws_the_cache(server):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    with chromium() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        expect(page.get_by_role("status").first).to_contain_text("API key")
        page.get_by_label("API key").fill(server.key)
        expect(page.locator("#model")).to_have_text("m · float32 on cpu")
        # 1,000 device pages at two a square: 300 used, 100 of those shared, and 200 cached.
        for state, squares in (("used", 100), ("shared", 50), ("cached", 100)):
            expect(page.locator(f"#device .{state}")).to_have_count(squares)
        expect(page.locator("#host .offloaded")).to_have_count(50)

        # The stand-in repeats its prompt until the context is full.
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator(".reply")).to_contain_text(f"user:{MARKUP}")
        expect(page.locator("#send")).to_have_text("Send")
        assert page.locator("#log img, #log b").count() == 0 and page.title() == "Octavo"

        page.get_by_label("Message").fill("again")
        page.keyboard.press("Enter")
        expect(page.locator(".error")).to_contain_text("maximum context length")
        page.get_by_role("button", name="Clear").click()
        page.get_by_label("Message").fill("afresh")
        page.keyboard.press("Enter")
        expect(page.locator(".reply")).to_contain_text("user:afresh")

        sent = [request.post_data_json["messages"] for request in requests if request.method == "POST"]
        assert [len(messages) for messages in sent] == [1, 3, 1]
        assert all(request.url.startswith(server.url) for request in requests)
        assert not errors
