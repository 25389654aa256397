"""`moerl report`: one offline HTML page about one run or several.

Begin at page.py, which gathers the data, with samples.py choosing the responses. In the browser, page.js draws it with
the parts in widgets.js, and responses.js shows and searches the responses. page.html holds the style.
"""
