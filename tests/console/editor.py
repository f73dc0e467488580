"""Steps in the policy editor."""


def text_of(page):
    return page.form("policies")[1]["text"]


def save(browser, page):
    digest = next(given["value"] for _, given in page.tags if given.get("id") == "save")
    return browser.submit(page, "policies", reviewed=digest)
