# The experiment of the DEREC-SIMPRO paper, on the two CSV files of DIGIX 2022 as they are published:
#
#   derec run --config conf/paper.yaml [ads=LOCATION feeds=LOCATION]
#
# It needs the extras realtabformer and ctgan. docs/experiments.md has the results on other data.
tables:
  ads: train/train_data_ads.csv
  feeds: train/train_data_feeds.csv
subject:
  ads: user_id
  feeds: u_userId
out: derec-paper
seed: 0

method: paper
synthesizers: [realtabformer, control, ctgan, tabddpm]

# The paper uses eight tasks and does not name them.
subgroup: ads.task_id
largest: 8

# The paper does not list its 43 columns either. Dropping these leaves 43.
drop:
  # Its "non-classifiable string features": lists and hashes.
  - ads.ad_click_list_v001
  - ads.ad_click_list_v002
  - ads.ad_click_list_v003
  - ads.ad_close_list_v001
  - ads.ad_close_list_v002
  - ads.ad_close_list_v003
  - ads.u_newsCatInterestsST
  - feeds.u_newsCatInterests
  - feeds.u_newsCatDislike
  - feeds.u_newsCatInterestsST
  - feeds.u_click_ca2_news
  - feeds.i_entities
  - feeds.i_docId
  - feeds.i_s_sourceId
  # A row id, two times and a constant.
  - ads.log_id
  - ads.pt_d
  - feeds.e_et
  - ads.site_id
