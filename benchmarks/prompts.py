"""Requests for the benchmarks on real weights, by kind. The texts are model-written fiction."""

_LETTER = """\
Dear residents, the water suply to Alder Court will be turned off on Tuesday 14 March between nine \
in the morning and three in the afternoon, while we replace the main valve in the basement. Please \
fill a kettle and a few bottels the night before, and do not run washing machines or dishwashers \
during those hours. When the water comes back it may look cloudy for a minute or two. This is only \
air in the pipes, and it is safe to drink once it runs clear."""

_CODE = """\
def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + order["price"] * order["quantity"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"customer": name, "total": total} for name, total in ranked]"""

_NOTICE = """\
The library opens at ten on weekdays and closes at six. Members may borrow up to twelve books at a \
time, and each loan lasts three weeks. A loan can be renewed twice, unless another member has \
reserved the book. The reading room on the first floor is kept quiet, and the room beside it can \
be booked for meetings at no charge."""

_MINUTES = """\
The committee met on Thursday evening in the boat shed. The treasurer reported that the summer \
regatta had raised more than expected. It was agreed that the north jetty will be repaired before \
the first frost. Several members asked about parking, but no decision was made. It was agreed that \
the annual fee will stay at forty pounds for another year. It was agreed that the old safety boat \
will be sold and the money put towards new life jackets."""

_STOCK = """\
Item: copper pipe, 15 mm. Shelf: A4. In stock: 120.
Item: brass elbow joint, 22 mm. Shelf: B1. In stock: 45.
Item: rubber washer, assorted sizes. Shelf: C7. In stock: 800.
Item: radiator bleed valve. Shelf: B3. In stock: 62.
Item: pipe insulation, 2 m length. Shelf: D2. In stock: 37."""

_LOG = """\
08:01:12 INFO server started and listening for connections
08:03:40 ERROR could not open the customer database: permission denied
08:03:41 INFO retrying in five seconds
08:03:46 ERROR could not write the daily report: no space left on device
08:04:02 INFO health check passed
08:09:15 ERROR could not send the reminder email: connection timed out"""

PROMPTS = {
    "editing": [
        f"Repeat this letter with its spelling mistakes corrected.\n\n{_LETTER}",
        f"Rename the variable totals to spending, and show the whole function.\n\n{_CODE}",
        f"Rewrite this notice, changing only three weeks to four weeks.\n\n{_NOTICE}",
    ],
    "extraction": [
        f"{_MINUTES}\n\nQuote each sentence above that says what was agreed.",
        f"{_STOCK}\n\nList every item above as JSON, with its name, shelf and stock.",
        f"{_LOG}\n\nCopy out the ERROR lines of this log.",
    ],
    # With nothing to copy, these show what speculation costs where it cannot help.
    "open_ended": [
        "Tell a short story about a lighthouse keeper who is afraid of the dark.",
        "Why does bread rise?",
        "Suggest a plan for a rainy weekend with two small children.",
    ],
}

_RECIPE = """\
Heat the oven to 180 degrees. Rub 100 grams of butter into 200 grams of flour until it looks like \
crumbs, then stir in the sugar and a pinch of salt. Slice four pears into a dish, scatter the \
mixture over them, and bake for half an hour, or until the top is golden. Let it stand for ten \
minutes before serving."""

_QUERY = """\
SELECT v.name, COUNT(t.id) AS trips, SUM(t.distance) AS total_distance
FROM vehicles AS v
JOIN trips AS t ON t.vehicle_id = v.id
WHERE t.started_at >= '2021-01-01' AND v.retired = FALSE
GROUP BY v.name
HAVING COUNT(t.id) > 10
ORDER BY total_distance DESC;"""

_EMAIL = """\
Hi Tomas, thanks for sending the drawings so quickly. I has looked at both versions, and I prefer \
the one with the wider stairs. Could you tells me what it would cost to move the kitchen window? \
We is away until the ninth, but you can reach me by phone at any time. Best wishes, Ingrid"""

_TIMETABLE = """\
The 07:15 ferry calls at Skerry Point and reaches Holm at 08:40. The 09:30 ferry sails direct and \
reaches Holm at 10:25. The 13:05 ferry calls at Skerry Point and Little Ness, and reaches Holm at \
14:55. The 17:45 ferry sails direct and reaches Holm at 18:40."""

_REVIEW = """\
We stayed three nights in May. The room was bright and the bed was very comfortable. Breakfast was \
cold by the time it reached us. The staff lent us bicycles without being asked. The lift was out \
of order for our whole stay. The garden is a lovely place to read in the evening."""

_CONFIG = """\
[database]
host = db.internal
port = 5432
pool_size = 20

[cache]
host = cache.internal
port = 6379
expiry_seconds = 300"""

# Model-written too, once the drafter was settled. Choose nothing by these.
UNTUNED_PROMPTS = {
    "editing": [
        f"Write this recipe out again, with apples in place of pears.\n\n{_RECIPE}",
        f"Change the year in this query to 2023, and show the whole query.\n\n{_QUERY}",
        f"Correct the grammar of this email.\n\n{_EMAIL}",
    ],
    "extraction": [
        f"{_TIMETABLE}\n\nMake a table of each ferry's departure, stops and arrival.",
        f"{_REVIEW}\n\nList the complaints in this review, in the guest's own words.",
        f"{_CONFIG}\n\nConvert these settings to JSON.",
    ],
    "open_ended": [
        "Describe a market town at dawn, as a baker would see it.",
        "How do migrating birds find their way?",
        "Give some advice to someone who is starting to learn the violin at forty.",
    ],
}
